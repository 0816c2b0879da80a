"""Output goes where it was meant to, with the permissions that it had, or the caller is told."""

import errno
import os
import stat
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import column, snapshot

import tfrio
from tfrio.cli.main import main

DATA = {"id": range(12), "key": range(12)}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs file modes and fcntl")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("options", [{"shards": 12}, {"max_shard_records": 1}])
def test_sidecars_that_sort_out_of_order(options):
    with pytest.warns(UserWarning, match="p_10.parquet sorts before.*p_9.*shard:05d") as caught:
        tfrio.write(DATA, "p_{shard}.tfrecord", sidecar="key", **options)
    assert len(caught) == 1
    tfrio.write(DATA, "padded_{shard:02d}.tfrecord", sidecar="key", **options)
    tfrio.write(DATA, "few_{shard}.tfrecord", sidecar="key", shards=10)


@pytest.mark.parametrize(
    "path",
    [
        Path("s3://bucket/t.tfrecord"),
        Path("gs://bucket") / "t.tfrecord",
        Path("simplecache::s3://bucket/t.tfrecord"),
        Path("https://user:hunter2@host/t.tfrecord"),
        os.path.normpath("memory://bucket/t.tfrecord"),
    ],
)
def test_a_url_that_lost_a_slash(path):
    for call in (lambda: tfrio.write(DATA, path), lambda: tfrio.read(path)):
        with pytest.raises(ValueError, match="pass the URL as a string") as caught:
            call()
        assert "hunter2" not in str(caught.value)
    assert not os.listdir()


@posix
@pytest.mark.parametrize("path", ["./s3:/t.tfrecord", Path("run:/t.tfrecord")])
def test_a_local_folder_with_a_colon(path):
    tfrio.write(DATA, path)
    assert len(tfrio.read(path)) == 12


def test_a_field_in_the_name_of_an_export():
    tfrio.write(DATA, "t.tfrecord")
    with pytest.raises(ValueError, match="{shard} in .* would not be filled in"):
        tfrio.convert("t.tfrecord", "t-{shard}.jsonl")


def modes():
    return {name: stat.S_IMODE(os.stat(name).st_mode) for name in snapshot(".")}


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440])
@pytest.mark.parametrize(("old", "new"), [(None, None), (2, 2), (2, 3), (None, 2)])
def test_an_overwrite_keeps_the_mode(mode, old, new):
    tfrio.write(DATA, "t.tfrecord", shards=old, sidecar="key")
    for name in snapshot("."):
        os.chmod(name, mode)
    tfrio.write(DATA, "t.tfrecord", shards=new, sidecar="key", mode="overwrite")
    assert list(modes().values()) == [mode] * (1 + 2 * (new or 1))


@posix
def test_each_file_keeps_its_own_mode_and_none_is_exposed_on_its_way():
    tfrio.write(DATA, "t.tfrecord", sidecar="key")
    os.chmod("t.tfrecord", 0o640)
    os.chmod("sidecar/t.parquet", 0o600)
    before = modes()
    with tfrio.Writer("t.tfrecord", sidecar="key", mode="overwrite") as writer:
        writer.write_batch(DATA)
        (staging,) = Path("_tfrio").glob("*.staged")
        assert not staging.stat().st_mode & 0o007
    assert modes() == before


@posix
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("t.parquet", "convert t.tfrecord t.parquet --overwrite"),
        ("t.csv", "convert t.tfrecord t.csv --overwrite"),
        ("t.html", "head t.tfrecord --html t.html --overwrite"),
        ("t.tfindex", "index t.tfrecord"),
    ],
)
def test_an_export_keeps_the_mode(name, command):
    tfrio.write(DATA, "t.tfrecord")
    Path(name).touch(0o600)
    assert CliRunner().invoke(main, command).exit_code == 0
    assert os.path.getsize(name)
    assert modes()[name] == 0o600


@pytest.mark.parametrize("options", [{}, {"manifest": False}, {"split": {"a": 0.5, "b": 0.5}}])
def test_resuming_a_finished_job_says_so(options):
    path = "{split}.tfrecord" if "split" in options else "t.tfrecord"
    first = tfrio.write({"id": range(12)}, path, mode="resume", **options)
    again = tfrio.write({"id": range(12)}, path, mode="resume", **options)
    assert not any(result.already_done for result in (first, *first.splits.values()))
    assert all(result.already_done for result in (again, *again.splits.values()))
    assert "already_done=True" in repr(again)
    assert sorted(column(again.files)) == list(range(12))


@pytest.mark.parametrize("command", ["convert", "repair"])
def test_the_command_says_that_it_was_already_done(command):
    tfrio.write(DATA, "in.tfrecord")
    first, again = (
        CliRunner().invoke(main, f"{command} in.tfrecord out.tfrecord --resume") for _ in "12"
    )
    assert (first.exit_code, again.exit_code) == (0, 0)
    assert "Already done" not in first.output
    assert "Already done" in again.output
    assert "Wrote" not in again.output


@posix
@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_macos_flushes_the_drives_cache(monkeypatch, failure):
    import fcntl

    tfrio.write(DATA, "t.tfrecord")  # imports what it needs while the platform is the real one
    full, plain = [], []

    def control(descriptor, command):
        assert command == fcntl.F_FULLFSYNC
        full.append(stat.S_ISDIR(os.fstat(descriptor).st_mode))
        if failure:
            raise OSError(failure, "injected")

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", plain.append)
    if failure == errno.EIO:
        with pytest.raises(OSError, match="injected"):
            tfrio.write(DATA, "u.tfrecord", fsync=True)
    else:
        tfrio.write(DATA, "u.tfrecord", fsync=True)
        assert set(full) == {True, False}
        assert len(plain) == (len(full) if failure else 0)

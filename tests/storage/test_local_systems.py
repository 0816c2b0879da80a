"""Local file systems that lack something, and readers that cannot use every index."""

import errno
import math
import os
import stat
import sys

import pytest
from support import column, snapshot

import tfrio
from tfrio import system


@pytest.fixture
def no_rename(monkeypatch):
    def replace(source, target):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", replace)


@pytest.fixture
def mounted(tmp_path, monkeypatch):
    mount = f"41 29 0:52 / {tmp_path}/my\\040bucket rw,nosuid shared:7 - fuse mountpoint-s3 rw\n"
    (tmp_path / "mounts").write_text(mount)
    monkeypatch.setattr(system, "MOUNTS", tmp_path / "mounts")
    return tmp_path / "my bucket"


def test_a_file_system_that_cannot_rename(path, no_rename):
    with pytest.raises(OSError, match="cannot rename.*s3://"):
        tfrio.write({"id": [1]}, path)


def test_mountpoint_is_refused_before_any_work(mounted, no_rename):
    def never():
        raise AssertionError
        yield

    with pytest.raises(OSError, match="cannot rename.*s3://"):
        tfrio.write(never(), mounted / "a.tfrecord")
    assert snapshot(mounted) == {}


def test_a_mounted_bucket_that_can_rename(mounted):
    tfrio.write({"id": [1]}, mounted / "a.tfrecord", manifest=False)
    assert list(snapshot(mounted)) == ["a.tfrecord"]


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
def test_a_mount_that_cannot_sync_folders(path, monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    if code == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            tfrio.write({"id": [1]}, path, fsync=True)
    else:
        tfrio.write({"id": [1]}, path, fsync=True)
        assert column(path) == [1]


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", {"cpu.max": "800000 100000", "a/b/cpu.max": "100000 100000"}, 1),
        ("0::/hidden", {"cpu.max": "200000 100000", "other/cpu.max": "1 100000"}, 2),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "4", "cpu/a/cpu.cfs_period_us": "1"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, math.inf),
    ],
)
def test_the_smallest_quota_of_nested_control_groups(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system._cpu_quota(str(tmp_path)) == cores


def test_text_indexes_of_compressed_files(tmp_path):
    for kind in "gzip", "zlib":
        tfrio.write({"id": [1]}, tmp_path / f"{kind}.tfrecord", compression=kind)
    with pytest.warns(UserWarning, match="DALI needs an uncompressed file"):
        tfrio.read(tmp_path / "gzip.tfrecord").write_index()
    with pytest.raises(ValueError, match="zlib"):
        tfrio.read(tmp_path / "zlib.tfrecord").write_index()
    assert [file.name for file in tmp_path.glob("*.tfindex")] == ["gzip.tfindex"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mounts there")
@pytest.mark.parametrize(("kind", "seen"), [("nfs4", b"old"), ("ext4", b"new")])
def test_a_file_on_a_network_mount_is_not_mapped_where_others_can_reach_it(
    tmp_path, monkeypatch, kind, seen
):
    device = tmp_path.stat().st_dev
    mounts = f"1 1 999:999 / /x rw - nfs a:/x rw\n2 1 {os.major(device)}:{os.minor(device)} / / rw"
    (tmp_path / "mountinfo").write_text(f"{mounts} shared:1 - {kind} server:/home rw\n")
    monkeypatch.setattr(system, "MOUNTS", tmp_path / "mountinfo")
    monkeypatch.setattr(system, "_is_on_network", system._is_on_network.__wrapped__)
    with open(tmp_path / "index", "w+b", buffering=0) as file:
        file.write(b"old" * 500_000)
        view = system.map_for_reading(file.fileno(), 1_500_000)
        os.pwrite(file.fileno(), b"new" * 500_000, 0)
    assert bytes(view) == seen * 500_000

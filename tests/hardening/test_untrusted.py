"""Manifests, intents, receipts and indexes come with the data, and may say anything."""

import contextlib
import copy
import json
import shutil
import struct
import sys

import numpy as np
import pytest
from hardening.operations import observed

import tfrio
from tfrio._core.framing import crc32c

DATA = {"id": np.arange(12), "x": np.arange(24, dtype=np.float32).reshape(12, 2)}
IDS = list(range(12))
ODD_VALUES = [None, True, -1, 2**70, 1.5, "", "../outside", [], [[]], {}, {"a": 1}]
UNREADABLE = {
    "empty": b"",
    "not UTF-8": b"\xff\xfe\xfd",
    "a list": b"[]",
    "deep": b"[" * 200_000,
    "long number": b"9" * 100_000,
    "a pickle": b"cbuiltins\nexit\n(tR.",
}

links = pytest.mark.skipif(sys.platform == "win32", reason="making a link needs a privilege")


def write(folder, **options):
    return tfrio.write(DATA, folder / "data.tfrecord", shards=2, workers=1, **options)


def ids(folder, **options):
    found = tfrio.read(folder / "data.tfrecord", workers=1, **options).to_numpy()["id"]
    return (found.values if isinstance(found, tfrio.Ragged) else found).tolist()


def variants(document, place=()):
    """The document with each of its parts in turn left out, or made each odd value."""
    node = document
    for key in place:
        node = node[key]
    for key in node if isinstance(node, dict) else range(min(len(node), 3)):
        for value in [..., *ODD_VALUES]:
            parent = changed = copy.deepcopy(document)
            for step in place:
                parent = parent[step]
            parent.pop(key) if value is ... else parent.__setitem__(key, value)
            yield (*place, key, value), json.dumps(changed).encode()
        if isinstance(node[key], dict | list) and key not in ("job", "manifest", 1):
            yield from variants(document, (*place, key))


class Scene:
    """A set that stopped at some point of its write, and a file beside its folder."""

    def __init__(self, root, pattern, stop_at=None):
        self.root, self.folder, self.outside = root, root / "set", root / "outside"
        self.outside.write_bytes(b"not ours")
        if stop_at is None:
            write(self.folder)
        else:
            with pytest.raises(OSError, match="stopped"), observed(root, self._stopper(*stop_at)):
                write(self.folder)
        self.file = min(self.folder.rglob(pattern))
        self.document = json.loads(self.file.read_bytes())
        self._files = {p: p.read_bytes() for p in self.folder.rglob("*") if p.is_file()}

    @staticmethod
    def _stopper(ending, count):
        seen = []

        def observer(operation):
            if operation.kind == "rename" and operation.target.endswith(ending):
                seen.append(operation)
                if len(seen) == count:
                    raise OSError("stopped")

        return observer

    @contextlib.contextmanager
    def forged(self, content):
        """With the document replaced. Whatever is done then must stay within the set's folder."""
        shutil.rmtree(self.folder)
        for path, original in self._files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if path == self.file else original)
        seen = []
        with observed(self.root, seen.append):
            yield
        touched = {name for operation in seen for name in operation[1:] if name}
        assert {name for name in touched if not name.startswith("set")} <= {"."}
        assert self.outside.read_bytes() == b"not ours"

    def each_forgery(self, check):
        failures = []
        for what, content in [*UNREADABLE.items(), *variants(self.document)]:
            try:
                with self.forged(content):
                    check()
            except Exception as error:
                failures.append(f"{what}: {error!r:.150}")
        assert not failures, f"{len(failures)} failed:\n" + "\n".join(failures[:12])


def test_any_manifest_gives_the_data_or_our_error(tmp_path):
    scene = Scene(tmp_path, "*.json")

    def check():
        with contextlib.suppress(tfrio.TfrioError):
            assert ids(scene.folder) in (IDS, IDS[:6], IDS[6:])  # a shard may have been left out
        assert ids(scene.folder, manifest=False) == IDS
        with contextlib.suppress(tfrio.TfrioError, FileExistsError):
            write(scene.folder, mode="resume")

    scene.each_forgery(check)


@pytest.mark.parametrize(
    ("pattern", "stop_at"),
    [
        ("*.intent", (".tfrecord", 2)),
        ("*.receipt", (".receipt", 2)),
        ("state", (".receipt", 2)),
        ("job", (".receipt", 2)),
    ],
)
def test_any_leftover_is_resumed_or_refused(tmp_path, pattern, stop_at):
    scene = Scene(tmp_path, pattern, stop_at)

    def check():
        with pytest.raises((tfrio.TfrioError, FileNotFoundError)):
            ids(scene.folder)
        try:
            write(scene.folder, mode="resume")
            found = ids(scene.folder)
        except (tfrio.TfrioError, FileExistsError):
            write(scene.folder, mode="overwrite")
            found = ids(scene.folder)
        assert found == IDS

    scene.each_forgery(check)


def escapes(scene):
    return ["../outside", str(scene.outside), "sidecar/../../outside", "..\\outside", "C:x", "a\0"]


@pytest.mark.parametrize("field", ["name", "sidecar"])
def test_a_manifest_cannot_name_files_elsewhere(tmp_path, field):
    scene = Scene(tmp_path, "*.json")
    for name in escapes(scene):
        scene.document["shards"][0][field] = name
        with scene.forged(json.dumps(scene.document).encode()):
            with pytest.raises(tfrio.TfrioError, match="not inside.*manifest=False"):
                ids(scene.folder)
            write(scene.folder, mode="overwrite")
            assert ids(scene.folder) == IDS


def test_an_intent_cannot_name_files_elsewhere(tmp_path):
    scene = Scene(tmp_path, "*.intent", (".tfrecord", 2))
    staged, final, size = scene.document["moves"][1]
    for name in [*escapes(scene), "../../../outside"]:
        for change in (
            {"removals": [name]},
            {"moves": [[staged, name, size]]},
            {"moves": [[name, final, len(b"not ours")]]},
        ):
            with scene.forged(json.dumps(scene.document | change).encode()):
                with pytest.raises(tfrio.TfrioError, match="outside the set's folder"):
                    write(scene.folder, mode="resume")
                write(scene.folder, mode="overwrite")
                assert ids(scene.folder) == IDS


@links
def test_a_linked_staging_folder_is_not_emptied(tmp_path):
    scene = Scene(tmp_path, "job", (".receipt", 2))
    other = tmp_path / "other"
    other.mkdir()
    (other / "precious").touch()
    shutil.rmtree(scene.file.parent)
    scene.file.parent.symlink_to(other)
    with contextlib.suppress(tfrio.TfrioError):
        write(scene.folder)
    assert [path.name for path in other.iterdir()] == ["precious"]


@links
def test_a_linked_sidecar_folder_is_not_emptied_by_an_intent(tmp_path):
    scene = Scene(tmp_path, "*.intent", (".tfrecord", 2))
    with scene.forged(json.dumps(scene.document | {"removals": ["sidecar/outside"]}).encode()):
        (scene.folder / "sidecar").symlink_to(tmp_path, target_is_directory=True)
        with contextlib.suppress(tfrio.TfrioError):
            write(scene.folder, mode="resume")


def test_an_oversized_manifest_is_not_read(tmp_path):
    scene = Scene(tmp_path, "*.json")
    with scene.file.open("r+b") as file:
        file.truncate((64 << 20) + 1)
    with pytest.raises(tfrio.TfrioError, match="larger than"):
        ids(scene.folder)


@pytest.mark.parametrize("name", ["data.tfrecord", "data.tfrecord.gz"])
def test_a_forged_index_gives_the_right_record_or_an_error(tmp_path, name):
    def records():
        dataset = tfrio.read(tmp_path / name, index_dir=tmp_path / "indexes")
        return dataset[IDS]["id"].tolist()

    tfrio.write(DATA, tmp_path / name, manifest=False)
    assert records() == IDS
    (index,) = (tmp_path / "indexes").iterdir()
    good = index.read_bytes()
    bounds = np.frombuffer(good, np.int64, offset=48)

    def sealed(values):
        body = values.tobytes()
        return good[:12] + struct.pack("<I", crc32c(body)) + good[16:48] + body

    assert sealed(bounds) == good
    wild = [bounds[::-1], -bounds, bounds << 50, bounds + 1, bounds[:-1], np.tile(bounds, 2)]
    damaged = [good[:20], good[:-16], good[:-1] + b"\1", *UNREADABLE.values()]
    for content in [*damaged, *map(sealed, wild)]:
        index.write_bytes(content)
        assert records() == IDS
        assert index.read_bytes() == good

    plausible = bounds.copy()
    plausible[1:3] += 1
    index.write_bytes(sealed(plausible))
    with pytest.raises(tfrio.CorruptRecordError):
        records()

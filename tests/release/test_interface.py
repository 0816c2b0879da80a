"""Every call and command line that a release took is still taken. Additions are welcome."""

import functools
import inspect

import pytest
from release import interface
from release.common import FIXTURES, pinned
from release.v0_2.cases import FIXTURES as FIXTURES_OF_0_2
from support import plain

import tfrio


def each_release(kind):
    """Parametrize a test over each name, and what a release recorded of it."""
    cases = {
        f"{release} {name}": (name, then)
        for release, fixtures in (("0.1", FIXTURES), ("0.2", FIXTURES_OF_0_2))
        for name, then in pinned(kind, fixtures).items()
    }
    return pytest.mark.parametrize(("name", "then"), cases.values(), ids=cases)


@each_release("names")
def test_names_members_and_base_classes(name, then):
    assert name in tfrio.__all__
    found = getattr(tfrio, name)
    members = {*dir(found), *getattr(found, "__dataclass_fields__", ())}
    assert set(then["members"]) <= members
    assert set(then["bases"]) <= {base.__name__ for base in getattr(found, "__mro__", ())}
    for member in then["properties"]:
        assert not inspect.isfunction(getattr(found, member, None))


# These defaults became None, so that a stated value can be told from none.
NOW_NONE = {("write_groups", "pad_value"), ("CsvOptions", "keep_empty_rows"), ("Image", "channels")}


@each_release("signatures")
def test_arguments_keep_their_place_and_default(name, then):
    now = interface.parameters(functools.reduce(getattr, name.split("."), tfrio))
    by_name = {parameter[0]: parameter for parameter in now}
    for place, (argument, kind, default) in enumerate(then):
        if kind == "VAR_KEYWORD":  # tried below
            continue
        _, kind_now, default_now = by_name.pop(argument)
        assert kind_now in (kind, "POSITIONAL_OR_KEYWORD"), argument
        assert kind == "KEYWORD_ONLY" or now[place][0] == argument
        expected = "None" if (name, argument) in NOW_NONE else default
        assert expected in (None, default_now), argument
    for argument, kind, default in by_name.values():
        assert default is not None or kind.startswith("VAR_"), f"{argument} is new and required"


RECORD_DEFAULTS = dict.fromkeys(["transform", "columns", "schema", "workers"])
OUTPUT_DEFAULTS = {
    **RECORD_DEFAULTS,
    **dict.fromkeys(["shards", "max_shard_bytes", "max_shard_records", "split", "sidecar"]),
    **dict.fromkeys(["compression_level", "storage_options", "progress"]),
    "compression": "infer",
    "mode": "error",
    "fsync": False,
    "manifest": True,
}
LOADER_DEFAULTS = {
    **dict.fromkeys(["rank", "world_size", "pad", "pad_value"]),
    **dict.fromkeys(["shuffle", "drop_remainder", "even", "truncate"], False),
    "seed": 0,
    "epochs": 1,
    "prefetch": 2,
}
DATA = {"id": [1, 2, 3]}


def _writer(inputs, path, **options):
    with tfrio.Writer(path, **options) as writer:
        writer.write_batch(DATA)


WRITES = {
    "write": lambda inputs, path, **options: tfrio.write(DATA, path, **options),
    "Writer": _writer,
    "write_map": lambda inputs, path, **options: tfrio.write_map(
        lambda n: {"id": n}, range(3), path, executor="thread", **options
    ),
    "write_groups": lambda inputs, path, **options: tfrio.write_groups(
        {"key": [1], "uri": [inputs / "a.csv"]}, path, by="key", series="id", **options
    ),
    "convert": lambda inputs, path, **options: tfrio.convert(inputs / "a.csv", path, **options),
    "repair": lambda inputs, path, **options: tfrio.repair(inputs / "a.tfrecord", path, **options),
}


@pytest.mark.parametrize("name", WRITES)
def test_output_options_are_taken_and_keep_their_defaults(name, tmp_path):
    (tmp_path / "a.csv").write_text("id,n\n1,2\n3,4\n")
    tfrio.write(DATA, tmp_path / "a.tfrecord")
    stated, unstated = tmp_path / "stated" / "b.tfrecord.gz", tmp_path / "not" / "b.tfrecord.gz"
    WRITES[name](tmp_path, stated, **OUTPUT_DEFAULTS)
    WRITES[name](tmp_path, unstated)
    assert stated.read_bytes() == unstated.read_bytes()
    assert (unstated.parent / "_tfrio").is_dir()
    with pytest.raises(FileExistsError):
        WRITES[name](tmp_path, unstated)


def test_record_options_are_taken_and_keep_their_defaults():
    assert tfrio.encode(DATA, **RECORD_DEFAULTS) == tfrio.encode(DATA)


@pytest.mark.parametrize("method", ["batches", "windows"])
def test_loader_options_are_taken_and_keep_their_defaults(method, path):
    tfrio.write(DATA, path)
    make = getattr(tfrio.read(path), method)
    assert list(map(plain, make(2, **LOADER_DEFAULTS))) == list(map(plain, make(2)))


def test_attributes_of_instances():
    error = tfrio.CorruptRecordError("message", "file", 1, 2)
    assert (error.path, error.record, error.offset) == ("file", 1, 2)


@each_release("commands")
def test_commands_and_flags(name, then):
    now = interface.commands()[name]
    assert now["arguments"] == then["arguments"]
    for flag, released in then["flags"].items():
        found = now["flags"].pop(flag)
        assert found["takes a value"] == released["takes a value"], flag
        assert found["repeats"] >= released["repeats"], flag
        assert found["required"] <= released["required"], flag
        assert released["default"] in (None, found["default"]), flag
        if found["choices"]:
            assert released["choices"] and set(released["choices"]) <= set(found["choices"]), flag
    assert not [flag for flag, found in now["flags"].items() if found["required"]]

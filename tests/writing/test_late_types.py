"""Types that show only after some records are written: in long streams, and across a resume."""

import json
from pathlib import Path

import pytest

import tfrio
from tfrio import Feature, SchemaError


def objects(empty, **fields):
    yield from ({"objects": []} for _ in range(empty))
    yield {"objects": [fields or {"label": 3}]}
    yield {"objects": []}


def assert_only_labels(path, empty):
    columns = tfrio.read(path).to_numpy()
    assert list(columns) == ["objects/label"]
    assert columns["objects/label"].to_list() == [[]] * empty + [[3], []]
    assert set(tfrio.read(path, manifest=False).infer_schema()) == {"objects/label"}


def test_a_stream_whose_first_struct_is_late_is_refused(tmp_path):
    with pytest.raises(SchemaError, match=r"row 1500.*schema=\{'objects/label': 'int64'\}"):
        tfrio.write(objects(1500), tmp_path / "t.tfrecord")


@pytest.mark.parametrize("empty", [5, 1500])
@pytest.mark.parametrize(
    "stated",
    [
        "int64",
        Feature("int64", (None,)),
        Feature("int64", encoding="raw"),
        Feature("int64", encoding="tensor"),
        Feature(sequence=True),
    ],
)
def test_stated_fields_take_the_empty_lists(tmp_path, stated, empty):
    with tfrio.Writer(tmp_path / "t.tfrecord", schema={"objects/label": stated}) as writer:
        for record in objects(empty):
            writer.write_batch({"objects": [record["objects"]]}) if empty < 10 else writer.write(
                record
            )
    assert_only_labels(tmp_path / "t.tfrecord", empty)


def test_a_field_left_out_of_the_schema_is_named(tmp_path):
    with pytest.raises(SchemaError, match="objects/score"):
        tfrio.write(
            objects(1500, label=3, score=0.5),
            tmp_path / "t.tfrecord",
            schema={"objects/label": "int64"},
        )


def test_input_that_can_be_read_again_starts_over(tmp_path):
    tfrio.write({"objects": [r["objects"] for r in objects(1500)]}, tmp_path / "t.tfrecord")
    assert_only_labels(tmp_path / "t.tfrecord", 1500)
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, objects(1500))))
    tfrio.convert(tmp_path / "t.jsonl", tmp_path / "u.tfrecord")
    assert_only_labels(tmp_path / "u.tfrecord", 1500)


STREAMS = {
    "empty, then floats": lambda i: {"x": [] if i < 25 else [0.5]},
    "empty throughout": lambda i: {"x": []},
    "empty, then structs": lambda i: {"x": [] if i < 25 else [{"a": "b"}]},
    "absent, then empty, then text": lambda i: {} if i < 22 else {"x": [] if i < 35 else ["a"]},
    "absent, then integers, then floats": lambda i: {} if i < 22 else {"x": 1 if i < 35 else 0.5},
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_resumed_write_has_the_same_bytes(tmp_path, name):
    def batches(stop=None):
        for i in range(50):
            if i == stop:
                raise OSError("the source went away")
            yield tfrio.Batch({k: [v] for k, v in {"id": i, **STREAMS[name](i)}.items()})

    options = {"max_shard_records": 10, "workers": 1}
    whole = tfrio.write(batches(), tmp_path / "a/t.tfrecord", **options)
    with pytest.raises(OSError, match="went away"):
        tfrio.write(batches(22), tmp_path / "b/t.tfrecord", **options)
    resumed = tfrio.write(batches(), tmp_path / "b/t.tfrecord", mode="resume", **options)
    assert [Path(f).read_bytes() for f in resumed.files] == [
        Path(f).read_bytes() for f in whole.files
    ]
    assert repr(resumed.schema) == repr(whole.schema)

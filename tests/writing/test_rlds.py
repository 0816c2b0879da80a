"""Episodes, images and the classes of features under `tfds=`, checked against TFDS itself."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tfds_folders import generate, records

import tfrio
from tfrio import Feature, Image, SchemaError

pytestmark = pytest.mark.framework
F = tfds.features
SCHEMA = {"steps/observation/image": "png", "steps/observation/depth": "png", "steps/time": "raw"}


def episode(length):
    rng = np.random.default_rng(length)
    return {
        "steps/observation/image": rng.integers(0, 256, (length, 6, 8, 3), np.uint8),
        "steps/observation/depth": rng.random((length, 4, 4), np.float32),
        "steps/action": rng.random((length, 7), np.float32),
        "steps/time": rng.random(length),
        "steps/is_last": np.arange(length) == length - 1,
        "steps/instruction": ["push"] * length,
    }


def nested(flat):
    tree = {}
    for name, value in flat.items():
        *parents, key = name.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = value
    return tree


def step_by_step(flat):
    steps = [dict(zip(flat, values)) for values in zip(*flat.values())]
    return {"steps": [nested(step)["steps"] for step in steps]}


def tree_of(folder):
    """The features as TFDS understands them."""
    return tfds.builder_from_directory(folder).info.features.to_json()


@pytest.mark.parametrize(
    ("form", "lengths"), [(dict, (3, 3)), (nested, (1, 4)), (step_by_step, (3, 0, 2))]
)
def test_steps_are_a_dataset_however_they_are_given(tmp_path, form, lengths):
    episodes = [episode(length) for length in lengths]
    given = [form(each) | {"id": 7} for each in episodes]
    tfrio.write(given, tmp_path / "train.tfrecord", schema=SCHEMA, tfds="mine")
    # A split whose episodes have another length has the same description.
    tfrio.write(
        [form(episode(5)) | {"id": 7}], tmp_path / "val.tfrecord", schema=SCHEMA, tfds="mine"
    )
    steps = tfds.builder_from_directory(tmp_path).info.features["steps"]
    image, depth = steps["observation"]["image"], steps["observation"]["depth"]
    assert type(steps) is F.Dataset and steps["action"].shape == (7,)
    assert (type(image), image.shape, image.encoding_format) == (F.Image, (6, 8, 3), "png")
    assert (depth.shape, depth.np_dtype) == ((4, 4, 1), np.float32)
    ours = tfrio.read(tmp_path, split="train")
    for theirs, own, expected in zip(records(tmp_path, "train"), ours, episodes, strict=True):
        assert theirs.pop("steps/instruction") == [b"push"] * len(expected.pop("steps/instruction"))
        for name, values in expected.items():
            assert np.array_equal(np.reshape(theirs[name], values.shape), values), name
        assert np.array_equal(own["steps/time"], expected["steps/time"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps/action": np.zeros((2, 7))}, "'steps/action', row 1: it has 2 steps, but .* has 3"),
        ({"steps/goal": 1}, "'steps/goal' must have a value for each step"),
    ],
)
def test_fields_that_are_not_one_for_each_step_are_refused(tmp_path, change, message):
    first = episode(3) | ({} if "steps/action" in change else change)
    with pytest.raises(SchemaError, match=message):
        tfrio.write([first, episode(3) | change], tmp_path / "a.tfrecord", schema=SCHEMA, tfds="a")
    assert not list(tmp_path.iterdir())


def test_a_group_of_single_values_is_no_episode(tmp_path):
    tfrio.write([{"steps": {"count": 9000}}], tmp_path / "train.tfrecord", tfds="walks")
    assert records(tmp_path, "train") == [{"steps/count": 9000}]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    rng = np.random.default_rng(0)
    step = {
        "rgb": F.Image(shape=(8, 8, 3), encoding_format="jpeg", doc="The wrist's camera."),
        "reward": F.Scalar(np.float32),
        "joints": F.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"),
    }
    features = {
        "steps": F.Dataset(step),
        "events": F.Dataset({"code": np.int32}),
        "objects": F.Sequence({"box": F.BBoxFeature(), "kind": F.ClassLabel(names=["a", "b"])}),
        "millimetres": F.Image(shape=(1, 3, 1), dtype=np.uint16),
        "colors": F.Image(shape=(2, 2, 3), dtype=np.uint16),
        "metres": F.Image(shape=(1, 3, 1), dtype=np.float32),
        "mask": F.LabeledImage(labels=3, shape=(2, 2, 1)),
        "clip": F.Video((None, 2, 2, 3)),
        "sound": F.Audio(sample_rate=8000),
        "pair": F.Translation(["de", "en"]),
        "unnamed": F.ClassLabel(num_classes=5),
    }
    rows = [
        {
            "steps": [
                {"rgb": np.full((8, 8, 3), 9, np.uint8), "reward": 0.5, "joints": rng.random(2)}
                for _ in range(length)
            ],
            "events": [{"code": 4}] * length,
            "objects": [{"box": F.BBox(0.0, 0.0, 0.5, 1.0), "kind": "b"}] * length,
            "millimetres": np.array([200, 1500, 4000], np.uint16).reshape(1, 3, 1),
            "colors": rng.integers(0, 65536, (2, 2, 3), np.uint16),
            "metres": np.array([0.25, 1.5, 4], np.float32).reshape(1, 3, 1),
            "mask": np.ones((2, 2, 1), np.uint8),
            "clip": [np.ones((2, 2, 3), np.uint8)] * length,
            "sound": np.arange(length),
            "pair": {"de": "ja", "en": "yes"},
            "unnamed": 3,
        }
        for length in (2, 3)
    ]
    return generate(tmp_path_factory.mktemp("made"), features, {"train": rows})


def test_images_decode_as_they_are_declared(made):
    names = ["millimetres", "colors", "metres"]
    loader = tfrio.read(made, columns=names).batches(2, transform=dict.fromkeys(names, Image()))
    (batch,) = loader
    assert [batch[name].dtype for name in names] == [np.uint16, np.uint16, np.float32]
    assert batch["metres"][0].ravel().tolist() == [0.25, 1.5, 4]
    for name in names:
        assert batch[name].tolist() == [record[name] for record in records(made, "train")]


def test_a_copy_keeps_the_classes_of_its_features(made, tmp_path):
    tfrio.write(tfrio.read(made), tmp_path / "plain.tfrecord")
    for name, source in ("direct", made), ("indirect", tmp_path / "plain.tfrecord"):
        tfrio.write(tfrio.read(source), tmp_path / name / "train.tfrecord", tfds="copy")
        expected = json.dumps(tree_of(made), sort_keys=True).replace("zlib", "bytes")
        assert json.dumps(tree_of(tmp_path / name), sort_keys=True) == expected
    assert records(tmp_path / "direct", "train") == records(made, "train")


def test_a_feature_that_was_changed_is_described_anew(made, tmp_path):
    tfrio.write(
        tfrio.read(made, columns=["steps/rgb", "steps/reward", "pair/en", "metres"]),
        tmp_path / "train.tfrecord",
        transform={"steps/rgb": Image(4)},
        schema={"steps/rgb": "png", "steps/reward": Feature("float16")},
        rename={"metres": "depth"},
        tfds="small",
    )
    features = tfds.builder_from_directory(tmp_path).info.features
    assert features["steps"]["rgb"].shape == (4, 4, 3)
    assert features["steps"]["reward"].np_dtype == np.float16
    (record, _) = records(tmp_path, "train")
    assert (record["pair/en"], record["depth"]) == (b"yes", [[[0.25], [1.5], [4]]])


def test_a_folder_whose_steps_are_a_plain_group_keeps_its_types(tmp_path):
    """As 0.2.0 wrote them."""
    days = np.array([["2026-01-01", "2026-01-02"]], "datetime64[D]")
    tfrio.write({"group/day": days}, tmp_path / "old" / "train.tfrecord", tfds="old")
    tfrio.write({"steps/day": days}, tmp_path / "train.tfrecord", tfds="old")
    old = (tmp_path / "old" / "features.json").read_text()
    (tmp_path / "features.json").write_text(old.replace('"group"', '"steps"'))
    assert np.array_equal(tfrio.read(tmp_path).to_numpy()["steps/day"], days)


@pytest.mark.skipif("TFRIO_PUBLIC_FILES" not in os.environ, reason="needs the public files")
def test_real_episodes_are_copied_as_they_are(tmp_path):
    real = Path(os.environ["TFRIO_PUBLIC_FILES"], "rlds", "bridge_dataset", "1.0.0")
    tfrio.write(tfrio.read(real, split="val[:2]"), tmp_path / "val.tfrecord", tfds="bridge")
    assert tree_of(tmp_path) == tree_of(real)
    assert records(tmp_path, "val") == records(real, "val[:2]")

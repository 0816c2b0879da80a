"""Transforms, bucketing, packing, mixing, Arrow batches, and windows with targets."""

import io
import itertools
import pickle
import threading
import traceback

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import plain, shrink

import tfrio


@pytest.fixture
def make(tmp_path):
    numbers = itertools.count()

    def dataset(data, **options):
        path = tmp_path / f"{next(numbers)}.tfrecord"
        tfrio.write(data, path, **options)
        return tfrio.read(path)

    return dataset


def png(height, width, shade=0):
    file = io.BytesIO()
    PIL.Image.new("RGB", (width, height), (shade, 0, 0)).save(file, "PNG")
    return file.getvalue()


MIXED = {
    "n": [1, None, 3, 4, 5],
    "s": ["a", "é", None, "", "e" * 100],
    "b": [b"x" * 200, b"", b"\xff", b"y", b"z" * 40_000],
    "l": [[1], [], None, [2, 3], [4]],
    "m": np.arange(20.0).reshape(5, 2, 2),
    "t": np.arange(5).astype("M8[s]"),
}


@pytest.mark.parametrize("size", [1, 2, 9])
def test_arrow_batches_hold_what_the_table_does(make, size):
    ds = make(MIXED)
    table = pa.Table.from_batches(ds.batches(size, format="arrow"))
    table.validate(full=True)
    assert table.equals(ds.to_arrow())
    assert table["b"].to_pylist() == MIXED["b"] == [b for x in ds.batches(size) for b in x["b"]]


@pytest.mark.parametrize("options", [{}, {"pad": "longest"}, {"horizon": 1}])
def test_arrow_windows_hold_what_numpy_ones_do(make, options):
    ds = make({name: MIXED[name] for name in "sbl"} | {"l": [[1], [], [2, 3], [4], []]})
    (arrays,), (batch,) = (
        ds.windows(2, batch_size=9, format=f, **options) for f in ("numpy", "arrow")
    )
    assert batch.to_pydict() == plain(arrays)


def test_a_mapping_of_transforms(make, tmp_path):
    words = tfrio.TextVectorization(vocabulary=["a", "b"])
    words.save(tmp_path / "words.json")
    ds = make({"site": ["x", None, "y"], "text": ["a b", "b", "c a a"], "x": [1, 2, 3]})
    hashing = tfrio.Hashing(99)
    transform = {
        "site": [hashing, lambda ids: ids + 1],
        "text": tmp_path / "words.json",
        "x": np.negative,
    }
    loader = ds.batches(3, transform=transform, pad="longest")
    assert plain(list(pickle.loads(pickle.dumps(loader)))) == [
        {
            "site": (hashing(["x", None, "y"]) + 1).tolist(),
            "text": [[2, 3, 0], [3, 0, 0], [1, 2, 2]],
            "text_length": [2, 1, 3],
            "x": [-1, -2, -3],
        }
    ]
    (batch,) = ds.batches(3, transform={"site": hashing, "x": pc.negate}, format="arrow")
    assert (batch["site"].null_count, batch["x"].to_pylist()) == (1, [-1, -2, -3])


def test_a_function_runs_before_padding_and_may_make_a_list_of_a_single_value(make):
    ds = make({"ids": [[1], [2, 3]], "text": ["ab", "c"]})
    transform = {
        "ids": lambda rows: [row + 1 for row in rows],
        "text": lambda texts: [list(text.encode()) for text in texts],
    }
    (batch,) = ds.batches(2, transform=transform, pad={"ids": 2, "text": 3})
    assert plain([batch["ids"], batch["text"]]) == [[[2, 0], [3, 4]], [[97, 98, 0], [99, 0, 0]]]
    (batch,) = ds.batches(2, transform={"text": transform["text"]}, pack={"text": 2})
    assert batch["text"].tolist() == [[97, 98], [99, 0]]


def test_hashing_makes_no_python_strings(make, monkeypatch):
    ds = make({"site": ["a", "b"]})
    monkeypatch.setattr("tfrio._core.spans.to_object_array", None)
    monkeypatch.setattr("tfrio._core.spans.to_objects", None)
    assert len(list(ds.batches(1, transform={"site": tfrio.Hashing(9)}))) == 2
    assert len(list(ds.batches(1, format="arrow"))) == 2


def test_rng_differs_by_seed_epoch_rank_and_batch(make):
    ds = make({"x": range(8)})

    def draws(**options):
        loader = ds.batches(2, transform=lambda batch, rng: rng.random(), **options)
        return [*loader, *loader]

    found = draws() + draws(seed=1) + draws(rank=1, world_size=2)
    assert len(set(found)) == len(found)
    assert draws(seed=0) == found[:8]


def test_a_failing_transform_keeps_its_traceback_and_leaves_no_thread(make):
    def picky(batch):
        return 1 // int(batch["x"][0] != 600)

    before = set(threading.enumerate())
    taken = []
    with pytest.raises(ZeroDivisionError) as caught:
        taken.extend(iter(make({"x": range(1000)}).batches(100, transform=picky)))
    assert "picky" in "".join(traceback.format_exception(caught.value))
    assert len(taken) == 6
    assert set(threading.enumerate()) <= before


def test_images(make):
    ds = make({"image": [png(5 + n, 9, n) for n in range(6)], "id": range(6)})
    image = tfrio.Image(size=(4, 4), crop="random", flip=True)
    for batch in ds.batches(4, shuffle="global", transform={"image": image}):
        assert batch["image"].shape[1:] == (4, 4, 3)
        assert batch["image"][:, 0, 0, 0].tolist() == batch["id"].tolist()
    (clips,) = ds.windows(2, batch_size=9, transform={"image": image})
    assert clips["image"].shape == (5, 2, 4, 4, 3)


@pytest.mark.parametrize(
    "load",
    [
        lambda ds, **options: ds.batches(2, **options),
        lambda ds, **options: ds.batches(3, shuffle=True, **options),
        lambda ds, **options: ds.sample(1).batches(3, shuffle="global", **options),
        lambda ds, **options: ds.windows(2, batch_size=2, shuffle=True, **options),
        lambda ds, **options: tfrio.mix([ds, ds]).batches(4, **options),
    ],
)
def test_a_broken_image_names_its_file_and_record(make, load):
    ds = make({"image": [png(4, 4)] * 3 + [b"not an image"] + [png(4, 4)] * 3})
    with pytest.raises(tfrio.SchemaError, match=r"'image', record 3 of .*0\.tfrecord.*not JPEG"):
        list(load(ds, transform={"image": tfrio.Image(size=2)}))


def test_bucketing_cuts_the_padding(make):
    lengths = np.random.default_rng(0).integers(1, 200, 3000)
    ds = make({"ids": [[1] * n for n in lengths]})
    batches = list(ds.batches(16, shuffle=True, bucket_by="ids", pad="longest", pad_multiple=4))
    widths = [batch["ids"].shape[1] for batch in batches]
    assert not any(width % 4 for width in widths)
    assert widths[:20] != sorted(widths[:20])
    assert sum(batch["ids"].size for batch in batches) < 1.06 * lengths.sum()


DOCUMENTS = {"ids": [[1, 2, 3], [], [4, 5], None, [6, 7]], "other": range(5)}


def test_concatenating(make):
    (batch,) = make(DOCUMENTS).batches(8, pack={"ids": 4}, pad_value=-1)
    assert plain(batch) == {
        "ids": [[1, 2, 3, 4], [5, 6, 7, -1]],
        "ids_segments": [[1, 1, 1, 2], [1, 2, 2, 0]],
        "ids_positions": [[0, 1, 2, 0], [0, 0, 1, 0]],
    }


def test_best_fit_keeps_documents_whole(make):
    ds = make(DOCUMENTS)
    (batch,) = ds.batches(8, pack={"ids": 4}, packing="best_fit")
    assert plain([batch["ids"], batch["ids_segments"]]) == [
        [[1, 2, 3, 0], [4, 5, 6, 7]],
        [[1, 1, 1, 0], [1, 1, 2, 2]],
    ]
    with pytest.raises(tfrio.SchemaError, match="'ids', record 0 of .*3 values.*truncate=True"):
        list(ds.batches(8, pack={"ids": 2}, packing="best_fit"))
    (batch,) = ds.batches(8, pack={"ids": 2}, packing="best_fit", truncate=True)
    assert batch["ids"].tolist() == [[1, 2], [4, 5], [6, 7]]


def test_features_packed_together(make, tmp_path):
    data = {
        "ids": [[1, 2], [3]],
        "tags": [["a", "b"], ["c"]],
        "w": [[0.5, 1], [2]],
        "odd": [[1], [2]],
    }
    loader = make(data).batches(2, pack=dict.fromkeys(["ids", "tags", "w"], 2))
    tfrio.write(loader, tmp_path / "packed")
    found = plain(tfrio.read(tmp_path / "packed").to_numpy())
    assert (found["tags"], found["w"]) == ([["a", "b"], ["c", ""]], [[0.5, 1], [2, 0]])
    with pytest.raises(tfrio.SchemaError, match="'odd', record 0 of .*equally long"):
        list(make(data).batches(2, pack={"ids": 2, "odd": 2}))


def test_a_mixture_keeps_its_proportions(make):
    parts = [
        make({"id": np.arange(size, dtype=kind)})
        for size, kind in [(50, "i2"), (7, "i8"), (9, "i1")]
    ]
    mixture = tfrio.mix(parts, [3, 1, 0], source_column="from")
    batches = list(itertools.islice(mixture.batches(40, epochs=None, shuffle=True), 5))
    assert all(abs(batch["from"].sum() - 10) <= 1 for batch in batches)
    ids, sources = (np.concatenate([batch[name] for batch in batches]) for name in ("id", "from"))
    assert ids.dtype == np.int64
    assert sorted(ids[sources == 1][7:14]) == list(range(7))
    (once,) = mixture.batches(1000)
    assert once["id"][once["from"] == 1].tolist() == list(range(7))
    assert 18 <= (once["from"] == 0).sum() <= 21
    assert plain(list(mixture.batches(1000, seed=1))) != plain([once])


def test_under_pack_the_weights_are_shares_of_tokens(make):
    short, long = make({"ids": [[1] * 3] * 50}), make({"ids": np.full((9, 40), 2, np.uint16)})
    loader = tfrio.mix([short, long], [1, 3]).batches(50, pack={"ids": 100}, epochs=None)
    assert abs((next(iter(loader))["ids"] == 2).mean() - 0.75) < 0.01


def test_a_horizon_targets_and_constants(make):
    ds = make({"y": range(7), "price": range(10, 17), "store": list("aaaabbb")})
    options = {"horizon": 1, "targets": ["y"], "constants": ["store"], "batch_size": 9}
    (batch,) = ds.windows(2, by="store", **options)
    assert plain(batch) == {
        "y": [[0, 1], [1, 2], [4, 5]],
        "price": [[10, 11], [11, 12], [14, 15]],
        "store": ["a", "a", "b"],
        "y_target": [[2], [3], [6]],
    }
    (shuffled,) = ds.windows(2, by="store", shuffle="global", **options)
    assert sorted(shuffled["y_target"].tolist()) == [[2], [3], [6]]
    with pytest.raises(tfrio.SchemaError, match="changes within a window; pass by='store'"):
        list(ds.windows(2, **options))


def test_windows_along_lists_and_sequences(make):
    data = {
        "y": [[1, 2, 3, 4], [5], None],
        "steps": [[[1], [], [2, 3], [4]], [[5]], []],
        "id": [7, 8, 9],
    }
    ds = make(data, schema={"steps": tfrio.Feature(sequence=True)})
    (batch,) = ds.windows(2, along=["y", "steps"], horizon=1, targets="y", batch_size=9)
    assert plain(batch) == {
        "y": [[1, 2], [2, 3]],
        "steps": [[[1], []], [[], [2, 3]]],
        "id": [7, 7],
        "y_target": [[3], [4]],
    }
    with pytest.raises(ValueError, match="no window at all"):
        list(ds.windows(5, along="y"))
    with pytest.raises(tfrio.SchemaError, match="record 1 of .*equally long"):
        list(make({"a": [[1], [2]], "b": [[1], []]}).windows(1, along=["a", "b"]))


def test_nothing_to_repeat_is_an_error_and_no_hang(make):
    ds = make({"ids": tfrio.Ragged(np.zeros(0, int), [0, 0, 0]), "x": [1, 2]})
    with pytest.raises(ValueError, match="no tokens to repeat"):
        next(iter(ds.batches(1, pack={"ids": 2}, epochs=None)))
    nothing = ds.filter(lambda batch: batch["x"] < 0)
    for source in (nothing, tfrio.mix([ds, nothing])):
        with pytest.raises(ValueError, match="no records"):
            next(iter(source.batches(1, epochs=None)))


RANKS = {"shuffle": True, "rank": 0, "world_size": 2}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda ds: ds.batches(1, transform={"nope": abs}), "transform names 'nope'"),
        (lambda ds: ds.batches(1, transform=tfrio.Hashing(2)), "map features"),
        (lambda ds: list(ds.batches(2, transform={"x": lambda x: x[:1]})), "number of rows"),
        (lambda ds: list(ds.batches(2, transform=lambda batch: None)), "returned None"),
        (lambda ds: ds.batches(1, format="pandas"), "format must be"),
        (lambda ds: ds.batches(1, shuffle="local"), "shuffle must be"),
        (lambda ds: ds.batches(1, bucket_by="nope"), "bucket_by names 'nope'"),
        (lambda ds: ds.batches(1, bucket_by="x"), "not a list"),
        (lambda ds: ds.batches(1, pad_multiple=8), "needs that too"),
        (lambda ds: ds.batches(1, pack={"nope": 2}), "pack names 'nope'"),
        (lambda ds: ds.batches(1, pack={"ids": 0}), "at least 1"),
        (lambda ds: ds.batches(1, pack=8), "must map"),
        (lambda ds: ds.batches(1, pack={"ids": 2}, pad="longest"), "do not go with it"),
        (lambda ds: ds.batches(1, pack={"ids": 2}, **RANKS), "epochs=None.*even=False"),
        (lambda ds: ds.batches(1, pack={"ids": 2}, transform={"x": abs}), "leaves out"),
        (lambda ds: ds.batches(1, pack={"x": 2}, transform={"x": lambda x, rng: x}), "random"),
        (lambda ds: ds.batches(1, packing="best_fit"), "needs pack="),
        (lambda ds: len(ds.batches(1, pack={"ids": 2})), "no length"),
        (lambda ds: ds.windows(2, pack={"ids": 2}), "do not apply"),
        (lambda ds: ds.windows(2, targets="x"), "needs a horizon"),
        (lambda ds: ds.windows(2, horizon=1, targets="nope"), "targets names 'nope'"),
        (lambda ds: ds.windows(2, along="x"), "not a list"),
        (lambda ds: ds.windows(2, constants="ids"), "fixed shape"),
        (lambda ds: tfrio.mix([ds, ds], [1, -1]), "not negative"),
        (lambda ds: tfrio.mix([ds, ds], [0, 0]), "not all zero"),
        (lambda ds: tfrio.mix([ds, ds], [1, float("nan")]), "finite"),
        (lambda ds: tfrio.mix([ds, ds], [1]), "2 datasets, but 1 weights"),
        (lambda ds: tfrio.mix(ds), "a list"),
        (lambda ds: tfrio.mix([ds], source_column="x"), "already"),
        (lambda ds: tfrio.mix([ds, tfrio.read(ds.files, columns="x")]), "only some .* 'ids'"),
        (
            lambda ds: tfrio.mix([ds, tfrio.read(ds.files, schema={"x": "datetime64[s]"})]),
            "feature 'x'",
        ),
        (lambda ds: tfrio.mix([ds]).batches(1, **RANKS), "epochs=None.*even=False"),
        (lambda ds: ds.batches(1, pad={"ids": 1}, truncate="left"), "True or False.*the last"),
        (lambda ds: ds.batches(1, shuffle_buffer="1GB"), "is for shuffle=True"),
        (lambda ds: ds.batches(1, shuffle=True, shuffle_buffer="much"), "must be a size"),
        (lambda ds: ds.batches(100, shuffle=True, shuffle_buffer=500), "one batch takes"),
        (lambda ds: ds.batches(1, shuffle="global", seed=None, rank=0, world_size=2), "same seed"),
        (lambda ds: ds.batches(1, transform=[abs, 3]), "a list of those"),
        (lambda ds: list(ds.batches(1, transform=[dict, {"nope": abs}])), "names 'nope'"),
        (lambda ds: ds.windows(1, along="ids", across_files=True), "does not apply"),
    ],
)
def test_bad_input(make, call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call(make({"x": [1, 2], "ids": [[1], [2, 3]]}))


def test_weights_in_a_mapping_are_not_ignored(path):
    tfrio.write({"id": range(9)}, path)
    ds = tfrio.read(path)
    for arguments in ([{ds: 3}], [[ds, ds], {1: 5, 2: 1}]):
        with pytest.raises(TypeError, match="a list of weights"):
            tfrio.mix(*arguments)


def test_misspelt_names_are_pointed_out(path):
    tfrio.write({"ids": [[1], []]}, path)
    with pytest.raises(TypeError, match="no option 'shufle'; it has .*shuffle"):
        tfrio.read(path).batches(2, shufle=True)
    with pytest.raises(tfrio.SchemaError, match="pad_value names 'id'"):
        tfrio.read(path).batches(2, pad="longest", pad_value={"id": -1})


def test_a_global_state_does_not_fit_a_function_that_keeps_other_records(path):
    tfrio.write({"id": range(20)}, path)
    first, second = (
        tfrio.read(path).filter(lambda b, least=least: b["id"] > least).batches(2, shuffle="global")
        for least in (3, 9)
    )
    with pytest.raises(ValueError, match="other view"):
        second.load_state_dict(first.state_dict(steps=1))


def test_changing_a_packed_batch_changes_no_other(path, monkeypatch):
    shrink(monkeypatch)
    tfrio.write({"ids": np.split(np.arange(3000), np.arange(1, 70).cumsum())}, path)
    found = []
    for batch in tfrio.read(path).batches(2, pack={"ids": 7}, epochs=2, prefetch=0):
        found += batch["ids"][batch["ids_segments"] > 0].tolist()
        batch["ids"].fill(-1)
    assert found == 2 * list(range(3000))

"""Feeding a model: decoded images, hashing, packing, the global shuffle and filters."""

import itertools
import shutil

import bare
import data
import numpy as np
from harness import BARE, Side, row
from limits import peak
from reading import BATCH, drain, written
from shapes import (
    assert_same_batches,
    click_spec,
    image_files,
    image_spec,
    tf_batches,
    with_defaults,
)

import tfrio

BINS = 2**20


@row
def decode_images(bench):
    import simplejpeg
    import tensorflow as tf

    columns, files = image_files(bench, 2000)

    def decoded(record):
        example = tf.io.parse_single_example(record, image_spec())
        pixels = tf.image.resize(tf.io.decode_jpeg(example["image"], 3), (224, 224))
        return {"image": tf.cast(pixels, tf.uint8), "label": example["label"]}

    def theirs():
        records = tf.data.TFRecordDataset(files, "", 8 << 20, tf.data.AUTOTUNE).shuffle(300)
        return records.map(decoded, tf.data.AUTOTUNE).batch(64).prefetch(tf.data.AUTOTUNE)

    def ours():
        transform = {"image": tfrio.Image(size=(224, 224))}
        return tfrio.read(files).batches(64, shuffle=True, transform=transform)

    def decode_only(image, _, buffer, out):
        simplejpeg.decode_jpeg(image, fastdct=True, buffer=buffer)

    if not bench.alone:
        first, second = (
            {int(n): image for b in batches for n, image in zip(b["label"], b["image"])}
            for batches in (theirs().as_numpy_iterator(), ours())
        )
        assert all(abs(first[n].astype(int) - second[n]).mean() < 2 for n in first)
    times = bench.time(
        Side("tuned tf.data", lambda _: drain(theirs())),
        bare.side(decode_only, columns["image"]),
        Side("tfrio", lambda _: drain(ours())),
    )
    bench.faster("decode images", times, "tuned tf.data", 1.3)


@row
def hash_and_filter(bench):
    import pyarrow.compute as pc
    import tensorflow as tf

    table = data.clicks(bench.size(1_000_000))
    path, texts = written(bench, table), [name for name in table.column_names if name[0] == "C"]

    def hashed(batch):
        return batch | {name: tf.strings.to_hash_bucket_fast(batch[name], BINS) for name in texts}

    def theirs():
        return tf_batches(str(path), click_spec(table), BATCH, then=hashed)

    def ours():
        transform = dict.fromkeys(texts, tfrio.Hashing(BINS))
        return with_defaults(path, table).batches(BATCH, transform=transform)

    if not bench.alone:
        assert_same_batches(theirs(), ours())
    times = bench.time(
        Side("tuned tf.data", lambda _: drain(theirs())), Side("tfrio", lambda _: drain(ours()))
    )
    bench.faster("hash clicks", times, "tuned tf.data", 6)

    rare = pc.field("I1") > int(pc.quantile(table["I1"], 0.99)[0].as_py())
    assert tfrio.read(path).filter(rare).to_arrow().equals(table.filter(rare))
    for form in ("numpy", "arrow"):

        def batches(ds, form=form):
            return drain(iter(ds.batches(BATCH, format=form)))

        times = bench.time(
            Side("reading it all", lambda _, f=batches: f(tfrio.read(path))),
            Side("tfrio", lambda _, f=batches: f(tfrio.read(path).filter(rare))),
        )
        limit = 0.5 if form == "numpy" else None
        bench.within(f"filter 1% of clicks, {form}", times, "reading it all", limit)


@row
def pack(bench):
    ids = data.documents(bench.size(50_000, 20))
    path, width = written(bench, {"ids": ids}), {"ids": data.CONTEXT}
    rows = [b["ids"][b["ids_segments"] > 0] for b in tfrio.read(path).batches(32, pack=width)]
    assert np.array_equal(np.concatenate(rows), ids.values)
    del rows
    plain = Side("plain batches", lambda _: drain(tfrio.read(path).batches(32)))
    labels = bare.fill(8 * len(ids.values))
    times = bench.time(
        plain,
        Side(BARE, lambda folder: [plain.run(folder), labels.run(folder)]),
        Side("tfrio", lambda _: drain(tfrio.read(path).batches(32, pack=width))),
    )
    bench.within("pack documents", times, "plain batches", 1.5)
    ids = data.documents(bench.size(50_000, 20), longest=1000)
    batches = tfrio.read(written(bench, {"ids": ids})).batches(32, pack=width, packing="best_fit")
    padding = 100 * (1 - len(ids.values) / sum(batch["ids"].size for batch in batches))
    bench.report("pack, best fit", f"{padding:.2f}% padding", padding, most=2)


@row
def global_shuffle(bench):
    ids = data.tokens(bench.size(50_000, 400))
    path = written(bench, {"ids": ids})

    def loader():
        return tfrio.read(path).batches(32, shuffle="global")

    sums = [batch["ids"].sum(axis=1) for batch in loader()]
    assert np.array_equal(np.sort(np.concatenate(sums)), np.sort(ids.sum(axis=1)))
    times = bench.time(
        Side("the same in order", lambda _: drain(tfrio.read(path).batches(32))),
        bare.scattered([path], len(ids), path.stat().st_size // len(ids)),
        Side("tfrio", lambda _: drain(loader())),
    )
    bench.within("global shuffle of tokens", times, "the same in order", 2)

    steps = len(sums) * 9 // 10
    state = loader().state_dict(steps=steps)

    def first_batch(state):
        resumed = loader()
        if state is not None:
            resumed.load_state_dict(state)
        return next(iter(resumed))

    expected = next(itertools.islice(loader(), steps, None))
    assert np.array_equal(first_batch(state)["ids"], expected["ids"])
    times = bench.time(
        Side("a start", lambda _: [first_batch(None) for _ in range(10)]),
        Side("tfrio", lambda _: [first_batch(state) for _ in range(10)]),
    )
    bench.within("resume at 90%, ten times", times, "a start", 2)


def first_batch_of(loader):
    return next(iter(loader))


@row
def many_foreign_shards(bench):
    folder, count = bench.folder / "foreign", bench.size(20_000, 4)
    ids = {"id": np.arange(10 * count)}
    tfrio.write(ids, folder / "data.tfrecord", shards=count, manifest=False)

    def first(**options):
        return lambda _: first_batch_of(tfrio.read(folder).batches(32, **options))

    times = bench.time(
        Side("a first batch in order", first()),
        Side("len()", lambda _: len(tfrio.read(folder))),
        Side("tfrio shuffled", first(shuffle=True)),
        Side("tfrio global", first(shuffle="global")),
    )
    for order, peer, limit in (("shuffled", "a first batch in order", 3), ("global", "len()", 2)):
        own = times | {"tfrio": times[f"tfrio {order}"]}
        bench.within(f"20,000 shards, {order}", own, peer, limit)
    shutil.rmtree(folder)


@row
def mixtures(bench):
    def source(name, rows):
        path = bench.folder / f"{name}.tfrecord"
        tfrio.write({"ids": data.documents(rows, longest=1000)}, path, mode="overwrite")
        return tfrio.read(path)

    count = bench.size(50_000, 1000)
    first, second, single = source("first", count), source("second", count), source("single", 1)

    def endless(other):
        mixture = tfrio.mix([first, other], weights=[1, 1])
        steps = count // 32
        return lambda _: drain(
            itertools.islice(mixture.batches(32, shuffle=True, epochs=None), steps)
        )

    times = bench.time(Side("a large source", endless(second)), Side("tfrio", endless(single)))
    bench.within("mix a source of one record", times, "a large source", 2)

    def packed(world_size, state=None):
        mixture = tfrio.mix([tfrio.read(ds.files) for ds in (first, second)], weights=[3, 1])
        options = {"shuffle": "global", "pack": {"ids": data.CONTEXT}}
        loader = mixture.batches(8, rank=0, world_size=world_size, **options)
        if state is not None:
            loader.load_state_dict(state)
        return loader

    state = packed(2).state_dict(steps=len(packed(2)) * 9 // 10)
    times = bench.time(
        Side("a start", lambda _: first_batch_of(packed(3))),
        Side("tfrio", lambda _: first_batch_of(packed(3, state))),
    )
    bench.within("resume a packed mixture", times, "a start", 3)


@row
def small_batches(bench):
    """The loader's own time for each batch, which is most of it when batches are small."""
    rows = np.arange(bench.size(400_000, 64))
    path = written(bench, {"x": rows, "site": rows.astype(str)})
    transforms = {
        "plain": None,
        "Hashing": {"site": tfrio.Hashing(BINS)},
        "a function": lambda batch: batch,
        "a function with rng": lambda batch, rng: batch,
    }
    for title, transform in transforms.items():
        loader = tfrio.read(path).batches(16, transform=transform)
        assert np.array_equal(np.concatenate([batch["x"] for batch in loader]), rows)
        times = bench.time(Side("tfrio", lambda _, loader=loader: drain(loader)))
        each = 1e6 * times["tfrio"] / len(loader)
        bench.report(f"batch of 16, {title}", f"{each:.0f} us", each)


@row
def constant_text(bench):
    rows = np.arange(bench.size(1_000_000, 200))
    columns = {"x": np.ones((len(rows), 8), np.float32), "y": rows}
    path = written(bench, columns | {"store": ["the only store"] * len(rows)})

    def windows(names, **options):
        return tfrio.read(path, columns=names).windows(24, batch_size=256, **options)

    for plain, ours in zip(windows(list(columns)), windows(None, constants="store"), strict=True):
        assert np.array_equal(plain["y"], ours["y"]) and set(ours["store"]) == {"the only store"}
    times = bench.time(
        Side("windows without it", lambda _: drain(windows(list(columns)))),
        Side("tfrio", lambda _: drain(windows(None, constants="store"))),
    )
    bench.within("windows with constant text", times, "windows without it", None)


@row
def memory_of_windows(bench):
    """The worst of a sweep, over the first 50 batches of each shuffle. A batch is under 10 MB."""
    rows = bench.size(1_000_000, 2000)
    shapes = [(3000, 1, 1, 32), (30_000, 1, 1, 4), (100, 1, 300, 32), (10, 5000, 1, 4096)]
    shapes += [(1000, 50, 3, 128), (20_000, 3, 10, 8)]
    for files in (1, 25):
        folder, worst = bench.fresh(), (0, "")
        columns = {"x": np.ones((rows, 8), np.float32), "y": np.arange(rows)}
        tfrio.write(columns, folder / "a.tfrecord", shards=files)
        fitting = [shape for shape in shapes if shape[0] * shape[2] < rows // files]
        for shape, shuffle in itertools.product(fitting, (True, "global")):
            call = f"windows(*{shape}, shuffle={shuffle!r})"
            job = f"all(zip(range(50), tfrio.read('a.tfrecord', workers=2).{call}))"
            worst = max(worst, (peak(folder, job)[0], call))
        bench.report(
            f"memory: windows, {files} files",
            "{:.0f} MiB for {}".format(*worst),
            worst[0],
            most=256,
        )
    bench.fresh()

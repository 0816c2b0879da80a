"""Training on the steps of episodes, and on windows along one long record."""

import zlib

import bare
import numpy as np
import psutil
from harness import Side, row
from limits import MIB, peak
from reading import drain

import tfrio

BATCH = 64
CAMERAS = ["steps/front", "steps/wrist"]
OFFSETS = {"steps/front": [-1, 0], "steps/wrist": [-1, 0], "steps/action": range(16)}
STEPS = f"explode('steps', offsets={OFFSETS}, index_column='t')"


def write_episodes(bench, folder):
    """160 episodes of 50 to 300 steps, each with two frames of about 16 KB and 7 actions."""
    rng, count = np.random.default_rng(0), bench.size(160, 4)

    def episode(number):
        length = rng.integers(50, 301)
        sizes = rng.integers(14_000, 19_000, (2, length))
        frames = {name: [rng.bytes(n) for n in own] for name, own in zip(CAMERAS, sizes)}
        return {"id": number, **frames, "steps/action": rng.random((length, 7), np.float32)}

    folder.mkdir(exist_ok=True)
    result = tfrio.write(
        list(map(episode, range(count))), folder / "a.tfrecord", shards=min(16, count)
    )
    return result.files


def our_batches(folder, shuffle, workers=None):
    steps = tfrio.read(folder, workers=workers).explode("steps", offsets=OFFSETS, index_column="t")
    return steps.batches(BATCH, shuffle=shuffle)


def tf_batches(files):
    import tensorflow as tf

    frames = tf.io.FixedLenSequenceFeature([], tf.string, allow_missing=True)
    spec = dict.fromkeys(CAMERAS, frames) | {
        "id": tf.io.FixedLenFeature([], tf.int64),
        "steps/action": tf.io.FixedLenSequenceFeature([7], tf.float32, allow_missing=True),
    }

    def steps(record):
        episode = tf.io.parse_single_example(record, spec)
        at = tf.range(tf.shape(episode["steps/action"], tf.int64)[0])
        found = {"id": tf.fill(tf.shape(at), episode["id"]), "t": at}
        for name, offsets in OFFSETS.items():
            wanted = at[:, None] + list(offsets)
            nearest = tf.clip_by_value(wanted, 0, at[-1])
            found |= {name: tf.gather(episode[name], nearest), f"{name}_mask": wanted == nearest}
        return found

    records = tf.data.TFRecordDataset(files, "", 8 << 20, tf.data.AUTOTUNE)
    samples = records.map(steps, tf.data.AUTOTUNE, deterministic=False).unbatch()
    return samples.shuffle(10_000).batch(BATCH).prefetch(tf.data.AUTOTUNE)


def digests(batches):
    """A checksum of each sample, by its episode and step; and the size of all their values."""
    found, nbytes = {}, 0
    for batch in batches:
        for n, key in enumerate(zip(batch["id"].tolist(), batch["t"].tolist())):
            values = [batch[name][n] for name in sorted(batch)]
            data = b"".join(b"".join(v) if v.dtype == object else v.tobytes() for v in values)
            found[key], nbytes = zlib.crc32(data), nbytes + len(data)
    return found, nbytes


@row
def episodes(bench):
    folder = bench.folder / "episodes"
    files = write_episodes(bench, folder)
    expected = None if bench.alone else digests(tf_batches(files).as_numpy_iterator())[0]
    steps = len(tfrio.read(folder).explode("steps"))
    for shuffle in ("global", True):
        title = f"episodes, shuffle={shuffle}"
        times = bench.time(
            Side("tuned tf.data", lambda _: drain(tf_batches(files))),
            bare.scattered(files, len(CAMERAS) * steps, 2 * 16_500),
            Side("tfrio", lambda _, shuffle=shuffle: drain(our_batches(folder, shuffle))),
        )
        bench.faster(title, times, "tuned tf.data", 3)
        if bench.alone:
            continue
        before = psutil.Process().io_counters().read_chars
        found, delivered = digests(our_batches(folder, shuffle))
        ratio = (psutil.Process().io_counters().read_chars - before) / delivered
        assert found == expected
        bench.report(f"{title}: bytes", f"reads {ratio:.2f}x what it delivers", ratio, most=1.5)
        mixed = np.mean([len(set(batch["id"])) for batch in our_batches(folder, shuffle)])
        bench.report(f"{title}: mixing", f"{mixed:.0f} episodes in a batch", mixed, least=40)

    times = bench.time(
        Side("reading every record", lambda _: drain(tfrio.read(folder).serialized())),
        Side("tfrio", lambda empty: len(tfrio.read(folder, index_dir=empty).explode("steps"))),
    )
    bench.within("step index", times, "reading every record", 2)


@row
def one_long_record(bench):
    def side(name, length):
        path, tokens = bench.folder / f"tokens-{length}.tfrecord", np.arange(length) * 7919 % 50_000
        tfrio.write([{"ids": tokens}], path, mode="overwrite")

        def windows():
            return tfrio.read(path).windows(
                128, 16, batch_size=BATCH, along="ids", shuffle="global"
            )

        expected = np.lib.stride_tricks.sliding_window_view(tokens, 128)[::16]
        found = np.concatenate([batch["ids"] for batch in windows()])
        assert sorted(found.tolist()) == sorted(expected.tolist())
        return Side(name, lambda _: drain(windows()))

    length = bench.size(50_000, 200)
    times = bench.time(side("a tenth of it", length), side("tfrio", 10 * length))
    bench.within("windows along one record", times, "a tenth of it", 12)


@row
def memory_of_episodes(bench):
    folder = bench.fresh()
    write_episodes(bench, folder)
    largest = max(map(len, tfrio.read(folder).serialized())) / MIB
    for shuffle in (False, True, "global"):
        call = f"batches({BATCH}, shuffle={shuffle!r})"
        most = peak(folder, f"for _ in tfrio.read('.', workers=2).{STEPS}.{call}: pass")[0]
        bench.report("memory: episodes", f"{most:.0f} MiB for {call}", most, most=256 + 2 * largest)
    bench.fresh()

"""How each kind of work speeds up with more workers, up to this machine's cores."""

import functools

import data
import loky
from episodes import our_batches, write_episodes
from harness import NAME, Side, row
from reading import BATCH, drain
from shapes import image_files

import tfrio


def compare(bench, title, work):
    """Time `work(folder, workers)` with 1, 2, 4 and so on."""
    counts = [1 << power for power in range(loky.cpu_count().bit_length())]
    times = bench.time(*(Side(f"tfrio {n}", functools.partial(work, workers=n)) for n in counts))
    one, *others = times.values()
    gains = ", ".join(f"{one / time:.1f}x on {n}" for n, time in zip(counts[1:], others))
    bench.report(f"cores: {title}", f"{one:.3f} s on 1, {gains}", one / min(times.values()))


def writing(columns, **options):
    return lambda folder, workers: tfrio.write(columns, folder / NAME, workers=workers, **options)


def reading(path, size, **options):
    return lambda _, workers: drain(tfrio.read(path, workers=workers).batches(size, **options))


@row
def many_cores(bench):
    def stored(columns, name=NAME):
        return tfrio.write(columns, bench.folder / name, mode="overwrite").files

    columns = data.sliced(data.array(bench.size(1_000_000)))
    compare(bench, "write array", writing(columns))
    compare(bench, "write array, gzip", writing(columns, compression="gzip"))
    compare(bench, "read array", reading(files := stored(columns), BATCH))
    compare(bench, "read array, shuffled", reading(files, BATCH, shuffle=True))
    compare(bench, "read array, gzip", reading(stored(columns, "a.tfrecord.gz"), BATCH))

    columns = {"ids": data.tokens(bench.size(50_000))}
    compare(bench, "write tokens", writing(columns))
    compare(bench, "read tokens", reading(files := stored(columns), 32))
    compare(bench, "read tokens, global", reading(files, 32, shuffle="global"))

    columns = data.clicks(bench.size(1_000_000))
    compare(bench, "write clicks", writing(columns))
    compare(bench, "read clicks, Arrow", reading(files := stored(columns), BATCH, format="arrow"))
    compare(bench, "read clicks, NumPy", reading(files, BATCH))

    files, transform = image_files(bench, 1000)[1], {"image": tfrio.Image(size=(224, 224))}
    compare(bench, "decode images", reading(files, 64, shuffle=True, transform=transform))

    files = write_episodes(bench, bench.folder / "episodes")
    compare(
        bench, "episodes, global", lambda _, workers: drain(our_batches(files, "global", workers))
    )

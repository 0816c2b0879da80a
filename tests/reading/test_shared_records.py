"""Records that several tasks share, as in a mixture, are read once."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import tfrio
from tfrio.dataset.dataset import view_of
from tfrio.reading import extents
from tfrio.reading.extents import Extent, Unread


def test_threads_that_load_the_same_records_get_one_buffer(path, monkeypatch):
    tfrio.write({"id": range(100)}, path)
    records = Unread([Extent(view_of(tfrio.read(path)).reader.files[0], 10, 90)], 80, 0)
    both_reading, read = threading.Barrier(2), extents.read_extents

    def slow_read(*args, **options):
        with contextlib.suppress(threading.BrokenBarrierError):  # as it is if only one reads
            both_reading.wait(0.2)
        return read(*args, **options)

    monkeypatch.setattr(extents, "read_extents", slow_read)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(Unread.load, [records, records])
    assert first is second and len(first) == 80

"""Write the text index that DALI and the `tfrecord` package read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfrio.errors import warn
from tfrio.reading.files import DataFile
from tfrio.storage.sets.naming import companion_name
from tfrio.storage.sets.ownership import index_place
from tfrio.storage.stores.base import Location


def _index_places(files: Sequence[DataFile], where: Location | None) -> list[Location]:
    if where is not None and len(files) == 1 and "." in where.name:
        stat = where.stat()
        if stat is None or not stat.is_folder:
            return [where]
    data = [place for file in files if isinstance(place := file.file.location, Location)]
    if len(data) < len(files):
        raise ValueError("an open file has no name; give the index's own name")
    return [(where or place.parent) / companion_name(place.name, ".tfindex") for place in data]


def export_indexes(files: Sequence[DataFile], where: Location | None) -> list[str]:
    """Write a line for each record: its offset and its size, framing included."""
    places = _index_places(files, where)
    names = [str(place) for place in places]
    if len(set(names)) < len({file.file.name for file in files}):
        raise ValueError("two of the files would get an index of the same name; index them apart")
    if taken := set(names) & {file.file.name for file in files}:
        raise ValueError(f"{taken.pop()} is a data file; give the index another name")
    compressions = {file.file.compression(): file.name for file in files}
    if "zlib" in compressions:
        raise ValueError(
            f"{compressions['zlib']} is compressed with zlib, which no reader of these indexes "
            "can open; convert it to an uncompressed file first"
        )
    if "gzip" in compressions:
        warn(
            f"{compressions['gzip']} is compressed, so its index has offsets in the uncompressed "
            "stream: the tfrecord package can use that, but DALI needs an uncompressed file"
        )
    written = []
    for file, place in zip(files, places):
        bounds = file.index()
        pairs = np.stack([bounds[:, 0], bounds[:, 1] - bounds[:, 0]], axis=1)
        parts = (pairs[start : start + 65536] for start in range(0, len(pairs), 65536))
        text = b"".join(b"%d %d\n" * len(part) % tuple(part.ravel().tolist()) for part in parts)
        place = index_place(file.file.location, place, text)
        place.store.make_folder(place.parent.path)
        place.write(text)
        written.append(place.url)
    return written

"""A first use of an installed tfrio that has its required dependencies and no others."""

import importlib.metadata
import importlib.util
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import tfrio


def use(folder: Path) -> None:
    x = np.arange(6000, dtype=np.float32).reshape(-1, 6)
    tfrio.write({"x": x, "id": np.arange(1000)}, folder / "array.tfrecord.gz", shards=2)
    dataset = tfrio.read(folder / "array.tfrecord.gz")
    assert np.array_equal(dataset.to_numpy()["x"], x)
    assert dataset[777]["id"] == 777
    assert sum(len(batch["id"]) for batch in dataset.batches(64, shuffle=True)) == 1000

    path = folder / "map.tfrecord"
    tfrio.write_map(lambda n: {"t": np.full(2, n / 3)}, range(50), path, schema={"t": "tensor"})
    assert tfrio.read(path)[49]["t"].tolist() == [49 / 3] * 2

    table = pa.table({"text": ["a b", "c"], "list": [[1, 2], None], "id": [8, 9]})
    words = tfrio.TextVectorization(vocabulary=["a", "b"])
    tfrio.write(table, folder / "table.tfrecord", transform={"text": words}, sidecar="id")
    found = tfrio.read(folder / "table.tfrecord").to_arrow().to_pydict()
    assert found == {"text": [[2, 3], [1]], "list": [[1, 2], None]}

    pixels = [folder / "0.csv", folder / "1.csv"]
    pixels[0].write_text("band\n1\n2\n")
    pixels[1].write_text("band\n3\n")
    listing = pa.table({"field": [5, 5], "uri": list(map(str, pixels))})
    path = folder / "groups.tfrecord"
    tfrio.write_groups(listing, path, by="field", uri="uri", series=["band"])
    assert np.ravel(tfrio.read(path)[0]["band"]).tolist() == [1, 2, 3, 0]


def main() -> None:
    assert Path(tfrio.__file__).is_relative_to(sys.prefix), tfrio.__file__
    for name in "pandas", "tensorflow", "torch", "dask", "Cython":
        assert importlib.util.find_spec(name) is None, f"{name} is installed"
    with tempfile.TemporaryDirectory() as folder:
        use(Path(folder))
    for script in importlib.metadata.distribution("tfrio").entry_points:
        program = Path(sysconfig.get_path("scripts"), script.name)
        assert "Usage" in subprocess.check_output([program, "--help"], encoding="utf-8")
    print(f"tfrio {tfrio.__version__} works on Python {sys.version.split()[0]}")


if __name__ == "__main__":
    main()

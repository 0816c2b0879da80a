"""Runs tests on the lowest versions that pyproject.toml declares, in environments of their own.

They import the checkout, whose core was compiled against NumPy 2, as a wheel's is. The extras are
in groups, because one's floor can lift another's, and so that a run can be short.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tomllib
from typing import NamedTuple

from building import ROOT, uv

TOOLS = ["pytest", "pytest-timeout", "pytest-xdist", "psutil"]

# These take much of the suite's time, and try tfrio's own logic rather than its dependencies.
SLOW = ["hardening", "training/test_exactly_once.py", "reading/test_explode_law.py"]

STORES = ["s3", "gcs", "azure"]
SERVERS = ("gcp-storage-emulator", *([] if shutil.which("minio") else ["moto[server]"]))


class Group(NamedTuple):
    extras: list[str]
    tests: list[str]
    tools: tuple[str, ...] = ()  # that only the tests need, and that are not lowered


GROUPS = {
    "core": Group(
        ["pandas", "polars", "images", "http"],
        ["-m", "not framework", *(f"--ignore=tests/{path}" for path in SLOW)],
        ("ml_dtypes",),
    ),
    # With datasets, which caps fsspec, so that these extras are shown to install beside it.
    "appends": Group(
        [*STORES, "huggingface"],
        [f"tests/storage/test_{name}.py" for name in ("buckets", "conditional_writes")],
        SERVERS,
    ),
    "stores": Group(
        [*STORES, "pandas"],
        [f"tests/storage/test_{name}.py" for name in ("stores", "remote_reading")],
        SERVERS,
    ),
    "huggingface": Group(
        ["huggingface", "images"],
        [f"tests/writing/test_huggingface{name}.py" for name in ("", "_conversions")],
    ),
    "dask": Group(
        ["dask"], ["tests/writing/distributed/test_dask.py"], ("h5py", "zarr", "tensorflow")
    ),
    "spark": Group(
        ["spark", "pandas", "s3"], ["tests/spark"], ("tensorflow", "pyspark[connect]", "zstandard")
    ),
    # With the JAX of its time, since later ones lack what this Keras calls.
    "keras": Group(
        ["keras"], ["tests/frameworks/test_recipes.py", "-k", "keras_on_jax"], ("jax==0.4.38",)
    ),
    "torch": Group(
        ["torch"],
        [f"tests/frameworks/test_{name}.py" for name in ("torch", "training")],
        ("grain", "tfrecord", "torchdata"),
    ),
    "tensorflow": Group(
        ["tensorflow", "pandas", "polars"],
        [f"tests/frameworks/test_tensorflow_{n}.py" for n in ("bytes", "code", "loaders", "spec")]
        # Its old protobuf accepts these malformed lengths, which later ones refuse, as we do.
        + ["-k", "not 6-byte"],
    ),
}


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def lowest_pins(requirements: list[str], python) -> list[str]:
    """Each requirement at the lowest version that can be installed with the others."""
    options = ["--resolution", "lowest-direct", "--no-header", "--no-annotate", "--python", python]
    pins = uv("pip", "compile", *options, "-", text="\n".join(requirements)).split()
    return [pin for pin in pins if name_of(pin) in map(name_of, requirements)]


def run(name: str, project: dict, arguments: list[str]) -> int:
    group, folder = GROUPS[name], ROOT / "build" / f"lowest-{name}"
    python, extras = folder / "bin/python", project["optional-dependencies"]
    wanted = [*project["dependencies"], *(line for extra in group.extras for line in extras[extra])]
    uv("venv", "--clear", "--python", sys.executable, folder)
    pins = lowest_pins(wanted, python)
    print(f"{name}: {' '.join(pins)}", flush=True)
    hypothesis = re.search(r"^hypothesis\S*", (ROOT / "requirements-dev.txt").read_text(), re.M)[0]
    tools = [*TOOLS, hypothesis, *group.tools]
    # Only the core's tests start enough processes to repay compiling every module first.
    compiling = ["--compile-bytecode"] * (name == "core")
    uv("pip", "install", *compiling, "--python", python, *wanted, *pins, *tools)
    command = [python, "-m", "pytest", "-q", "--timeout", "300", *group.tests, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    return subprocess.run(command, cwd=ROOT, env=environment).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--group", action="append", choices=GROUPS, help="by default, all")
    options, for_pytest = parser.parse_known_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [project["dependencies"], *project["optional-dependencies"].values()]
    if unbounded := [line for lines in declared for line in lines if ">=" not in line]:
        sys.exit(f"pyproject.toml gives no lower bound for {', '.join(unbounded)}")
    grouped = {extra for group in GROUPS.values() for extra in group.extras}
    if untested := project["optional-dependencies"].keys() - grouped:
        sys.exit(f"no group tests the extra {', '.join(sorted(untested))}")
    if failed := [name for name in options.group or GROUPS if run(name, project, for_pytest)]:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()

"""Runs tests on the lowest versions that pyproject.toml declares, in environments of their own.

They import the checkout, whose core was compiled against NumPy 2, as a wheel's is. The extras are
in groups, because one's floor can lift another's: s3fs, for one, pins a recent fsspec.
"""

import argparse
import os
import re
import subprocess
import sys
import tomllib
from typing import NamedTuple

from building import ROOT

TOOLS = ["pytest", "pytest-timeout", "pytest-xdist", "psutil"]

# These take much of the suite's time, and try tfrio's own logic rather than its dependencies.
SLOW = ["hardening", "training/test_exactly_once.py", "reading/test_explode_law.py"]


class Group(NamedTuple):
    extras: list[str]
    tests: list[str]
    tools: tuple[str, ...] = ()  # that only the tests need, at their newest versions


GROUPS = {
    "core": Group(
        ["pandas", "polars", "images", "http"],
        ["-m", "not framework", *(f"--ignore=tests/{path}" for path in SLOW)],
        ("ml_dtypes",),
    ),
    "stores": Group(
        ["s3", "gcs", "azure", "pandas"],
        [f"tests/storage/test_{name}.py" for name in ("stores", "remote_reading", "buckets")],
        ("gcp-storage-emulator", "moto[server]"),
    ),
    "dask": Group(
        ["dask"], ["tests/writing/distributed/test_dask.py"], ("h5py", "zarr", "tensorflow")
    ),
    "spark": Group(["spark", "pandas", "s3"], ["tests/spark"], ("tensorflow",)),
    "tensorflow": Group(
        ["tensorflow", "pandas", "polars"],
        [f"tests/frameworks/test_tensorflow_{n}.py" for n in ("bytes", "code", "loaders", "spec")],
    ),
}


def uv(*arguments, text=None) -> str:
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    return subprocess.run(command, input=text, text=True, check=True, stdout=subprocess.PIPE).stdout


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
    uv("pip", "install", "--compile-bytecode", "--python", python, *wanted, *pins, *tools)
    command = [python, "-m", "pytest", "-q", "--timeout", "300", *group.tests, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    return subprocess.run(command, cwd=ROOT, env=environment).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--group", action="append", choices=GROUPS, help="by default, core")
    options, for_pytest = parser.parse_known_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [project["dependencies"], *project["optional-dependencies"].values()]
    if unbounded := [line for lines in declared for line in lines if ">=" not in line]:
        sys.exit(f"pyproject.toml gives no lower bound for {', '.join(unbounded)}")
    sys.exit(max(run(name, project, for_pytest) for name in options.group or ["core"]))


if __name__ == "__main__":
    main()

"""Compiles and links the core for other platforms with `zig cc`. Nothing that it makes is run.

Python's headers come from conda-forge, and NumPy's from the platform's own wheel.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

from building import ROOT, uv

PYTHON = "3.14"
# zig turns off by name what its baseline lacks, and then a function's own target cannot add it.
X86 = "-mcpu=baseline+crc32"
ON_MACOS = ["-undefined", "dynamic_lookup"]
WARNINGS = ["implicit-function-declaration", "incompatible-pointer-types", "int-conversion"]


class Platform(NamedTuple):
    zig: str
    conda: str
    uv: str
    flags: list[str]


PLATFORMS = {
    "macos-arm": Platform("aarch64-macos", "osx-arm64", "aarch64-apple-darwin", ON_MACOS),
    "macos-x86": Platform("x86_64-macos", "osx-64", "x86_64-apple-darwin", [X86, *ON_MACOS]),
    "windows": Platform("x86_64-windows-gnu", "win-64", "x86_64-pc-windows-msvc", [X86]),
    # conda-forge has no Python for musl, so this takes the headers of the one for glibc.
    "musl": Platform("x86_64-linux-musl", "linux-64", "x86_64-unknown-linux-musl", [X86]),
}


def python_flags(platform: Platform, folder: Path) -> list[str]:
    """Install the platform's Python, and return the flags that build against it."""
    if not folder.exists():
        create = ["micromamba", "create", "--yes", "--quiet"]
        create += ["--prefix", folder, "--platform", platform.conda, "--no-deps", "--no-pyc"]
        create += ["--override-channels", "-c", "conda-forge", f"python={PYTHON}"]
        subprocess.run(create, env=os.environ | {"CONDA_OVERRIDE_OSX": "14"}, check=True)
    headers = next(folder.rglob("Python.h")).parent
    return [f"-I{headers}", *map(str, folder.glob(f"libs/python{PYTHON.replace('.', '')}.lib"))]


def numpy_flags(platform: Platform, folder: Path) -> list[str]:
    """Check that every dependency has a wheel for the platform, and unpack NumPy's."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wheels = ["--python-platform", platform.uv, "--python-version", PYTHON, "--only-binary=:all:"]
    uv("pip", "compile", *wheels, "-", text="\n".join(project["dependencies"]))
    uv("pip", "install", *wheels, "--python", sys.executable, "--target", folder, "numpy")
    return [f"-I{folder}/numpy/_core/include", "-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION"]


def build(name: str, sources: list[Path], level: str) -> bool:
    platform, folder = PLATFORMS[name], ROOT / "build/cross" / name
    command = [sys.executable, "-m", "ziglang", "cc", "-target", platform.zig, "-shared", "-g0"]
    command += [f"-O{level}", "-fno-sanitize=all", f"-I{ROOT}/src/tfrio/_core", *platform.flags]
    command += [f"-Werror={warning}" for warning in WARNINGS]
    command += python_flags(platform, folder / "python") + numpy_flags(platform, folder / "numpy")
    failed = [
        source.stem
        for source in sources
        if subprocess.run([*command, source, "-o", folder / f"{source.stem}.so"]).returncode
    ]
    verdict = (
        f"FAILED {', '.join(failed)}" if failed else f"{len(sources)} modules compile and link"
    )
    print(f"{name}: {verdict}", flush=True)
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", action="append", choices=PLATFORMS, help="by default, all")
    parser.add_argument("--optimise", action="store_true", help="compile as a release would")
    options = parser.parse_args()
    if shutil.which("micromamba") is None:
        sys.exit("micromamba was not found, and is needed for Python's headers")
    # Whatever it is asked, setup.py first translates the core to C.
    subprocess.run([sys.executable, "setup.py", "--quiet", "--version"], cwd=ROOT, check=True)
    modules = sorted(path.relative_to(ROOT) for path in ROOT.glob("src/tfrio/_core/*.pyx"))
    sources = [ROOT / "build/cython" / module.with_suffix(".c") for module in modules]
    level = "3" if options.optimise else "0"
    return sum(not build(name, sources, level) for name in options.platform or PLATFORMS)


if __name__ == "__main__":
    sys.exit(main())

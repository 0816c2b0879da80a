"""Builds the sdist and the wheel, and uses tfrio as installed from them and from git.

All of it happens in fresh environments outside the checkout. The git install is of the last commit.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import building
from building import ROOT

TEST_PACKAGES = [
    *re.findall(r"^hypothesis\S*", (ROOT / "requirements-dev.txt").read_text(), re.M),
    *["pytest", "pytest-xdist", "psutil", "pandas", "polars", "ml_dtypes", "pillow", "simplejpeg"],
    "aiohttp",
]


class Workshop:
    def __init__(self, folder: Path, optimise: bool) -> None:
        self.folder = folder
        compiler = building.require("cc", "gcc")
        self.environment = building.compiler_with(compiler, [] if optimise else ["-O0"], folder)
        self.environment.pop("PYTHONPATH", None)

    def run(self, *command, cwd=None) -> str:
        done = subprocess.run(
            command,
            cwd=cwd or self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{done.stdout}\nFAILED: {' '.join(map(str, command))}")
        return done.stdout.strip()

    def build(self) -> tuple[Path, Path]:
        """The sdist, and the wheel made from it. From a copy, which has no stale build files."""
        source, dist = self.folder / "source", self.folder / "dist"
        names = self.run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
        for name in names.split("\0"):
            if (ROOT / name).is_file():
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, source / name)
        self.run(sys.executable, "-m", "build", "--outdir", dist, source)
        return next(dist.glob("*.tar.gz")), next(dist.glob("*.whl"))

    def install(self, python, *requirements) -> None:
        pip = [sys.executable, "-m", "pip", "--python", python]
        self.run(*pip, "install", "--no-compile", *requirements)

    def try_out(self, name: str, requirement, base=sys.executable) -> Path:
        """Install into a new environment, and run the smoke test. Returns its Python."""
        python = self.folder / name / "bin/python"
        self.run(base, "-m", "venv", "--without-pip", python.parent.parent)
        self.install(python, requirement)
        print(f"{name}:", self.run(python, "-W", "error", ROOT / "campaigns/smoke.py"), flush=True)
        return python

    def interpreter(self, version: str) -> Path:
        pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
        found = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
        for python in filter(None, found):
            # A pyenv shim is on the PATH even for a version that is not selected.
            if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                return Path(python)
        if shutil.which("micromamba") is None:
            sys.exit(f"Python {version} was not found, nor micromamba to install it with")
        prefix = self.folder / f"python{version}"
        create = ["micromamba", "create", "--yes", "--prefix", prefix]
        self.run(*create, "--override-channels", "-c", "conda-forge", f"python={version}")
        return prefix / "bin/python"


def check_contents(sdist: Path, wheel: Path) -> None:
    def sources(*patterns):
        found = (path for pattern in patterns for path in (ROOT / "src/tfrio").rglob(pattern))
        return {path.relative_to(ROOT / "src").as_posix() for path in found}

    with zipfile.ZipFile(wheel) as archive:
        in_wheel = set(archive.namelist())
    with tarfile.open(sdist) as archive:
        in_sdist = {name.partition("/")[2] for name in archive.getnames()}
    python = {"tfrio/py.typed", *sources("*.py", "*.pyi")}
    modules = {name.removesuffix(".pyx") for name in sources("*.pyx")}
    info = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
    compiled = {name for name in in_wheel if name.endswith(".so")}
    wanted = python | {f"{module}.pyi" for module in modules} | {f"{info}/licenses/LICENSE"}
    native = sources("*.pyx", "*.pxd", "*.h")
    problems = {
        "the wheel lacks": wanted - in_wheel,
        "the wheel has not compiled": modules - {name.partition(".")[0] for name in compiled},
        "the wheel should not have": {
            name for name in in_wheel - wanted - compiled if not name.startswith(info)
        },
        "the sdist lacks": {"LICENSE", *(f"src/{name}" for name in python | native)} - in_sdist,
        "the sdist should not have": {
            name for name in in_sdist if name.startswith("build/") or name.endswith((".so", ".pyc"))
        },
    }
    if any(problems.values()):
        sys.exit("\n".join(f"{what} {sorted(names)}" for what, names in problems.items() if names))
    print(f"{sdist.name} and {wheel.name} hold what they should", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pythons", nargs="+", default=[], help="also run the tests on these")
    parser.add_argument("--optimise", action="store_true", help="compile as a release would")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workshop = Workshop(Path(folder), options.optimise)
        sdist, wheel = workshop.build()
        check_contents(sdist, wheel)
        workshop.try_out("wheel", wheel)
        commit = workshop.run("git", "rev-parse", "HEAD", cwd=ROOT)
        workshop.try_out("git", f"git+{ROOT.as_uri()}@{commit}")
        failed = []
        for version in options.pythons:
            python = workshop.try_out(f"sdist-{version}", sdist, workshop.interpreter(version))
            workshop.install(python, *TEST_PACKAGES)
            tests = [python, "-m", "pytest", "-q", "-m", "not framework", "-p", "no:cacheprovider"]
            tests += ["-n", "2", "--dist", "loadfile"]
            if subprocess.run(tests, cwd=ROOT, env=workshop.environment).returncode:
                failed.append(version)
    if failed:
        sys.exit(f"FAILED: the tests, on Python {' and '.join(failed)}")


if __name__ == "__main__":
    main()

"""Builds of the core with other compiler flags, kept apart from the one in src/."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Python's own flags make signed overflow wrap, which would hide it, and MSVC has no such flag.
SANITIZERS = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-wrapv"]


def require(program: str, package: str) -> str:
    found = shutil.which(program)
    if found is None:
        sys.exit(f"{program} was not found; on Debian, install {package}")
    return found


def uv(*arguments, text=None) -> str:
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    return subprocess.run(command, input=text, text=True, check=True, stdout=subprocess.PIPE).stdout


def compiler_with(compiler: str, flags: list[str], folder: Path) -> dict[str, str]:
    """An environment in which `flags` come last, and so override those of setup.py."""
    script = folder / "cc"
    text = f'#!/bin/sh\nexec {shlex.quote(compiler)} "$@" {shlex.join(flags)}\n'
    folder.mkdir(parents=True, exist_ok=True)
    script.write_text(text)
    script.chmod(0o755)
    linking = "--coverage" * ("--coverage" in flags)  # the sanitizers' runtime is preloaded instead
    return os.environ | {"CC": str(script), "LDSHARED": f"{compiler} -shared {linking}"}


def build(name: str, compiler: str, flags: list[str]) -> Path:
    """Copy the package to build/`name` and compile it there. Returns the folder to import from."""
    folder = ROOT / "build" / name
    library, stamp = folder / "lib", folder / "flags"
    environment = compiler_with(compiler, flags, folder)
    command = [sys.executable, "setup.py", "--quiet", "build_ext"]
    command += ["--build-lib", str(library), "--build-temp", str(folder / "objects")]
    if not stamp.exists() or stamp.read_text() != shlex.join([compiler, *flags]):
        command.append("--force")
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    stamp.write_text(shlex.join([compiler, *flags]))
    for stale in library.rglob("*.py"):
        stale.unlink()
    compiled = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "src/tfrio", library / "tfrio", ignore=compiled, dirs_exist_ok=True)
    return library


def sanitized(library: Path, runtime: str) -> dict[str, str]:
    """An environment in which Python imports this build, under the sanitizers' runtime."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(library), str(ROOT / "tests")]),
        "LD_PRELOAD": runtime,
        # Python frees little at exit, so leaks are counted by tests/hardening instead.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=5",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "OPENBLAS_NUM_THREADS": "1",
    }

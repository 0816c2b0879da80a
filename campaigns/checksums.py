"""Checks the x86, ARMv8 and portable code in crc32c.h against one set of vectors.

It runs on x86-64 Linux, and uses qemu-user for the other processors.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import building

sys.path.append(str(building.ROOT / "tests"))

from core.plain import crc32c

PACKAGES = {
    "gcc": "gcc",
    "clang": "clang",
    "aarch64-linux-gnu-gcc": "gcc-aarch64-linux-gnu",
    "qemu-aarch64": "qemu-user",
    "qemu-x86_64": "qemu-user",
}
# The compiler, the emulator, and the code that the header should choose there.
BUILDS = [
    ("gcc", "", "sse4.2"),
    ("clang", "", "sse4.2"),
    ("gcc", "qemu-x86_64 -cpu core2duo", "portable"),
    ("clang", "qemu-x86_64 -cpu core2duo", "portable"),
    ("aarch64-linux-gnu-gcc", "qemu-aarch64", "armv8"),
    ("clang --target=aarch64-linux-gnu", "qemu-aarch64", "armv8"),
]
FLAGS = ["-O3", "-static", "-Wall", "-Wextra", "-Werror", f"-I{building.ROOT}/src/tfrio/_core"]


def vectors(data):
    """Every length to past two rounds of the three-lane loop, and some long ones, at 8 offsets."""
    yield 0, 9, 0xE3069283
    for offset in range(8):
        crc = 0
        for size in range(len(data) - offset):
            if size < 3200 or size % 9973 == 0:
                yield offset, size, crc
            crc = crc32c(data[offset + size : offset + size + 1], crc)


def main() -> int:
    for program, package in PACKAGES.items():
        building.require(program, package)
    data = b"123456789" + random.Random(0).randbytes((1 << 17) - 9)
    lines = [" ".join(map(str, vector)) for vector in vectors(data)]
    source, failed = Path(__file__).with_suffix(".c"), False
    with tempfile.TemporaryDirectory() as folder:
        program, file = Path(folder, "check"), Path(folder, "data")
        file.write_bytes(data)
        for compiler, emulator, code in BUILDS:
            subprocess.run([*compiler.split(), *FLAGS, source, "-o", program], check=True)
            command = [*emulator.split(), program, file]
            done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
            good = done.returncode == 0 and done.stdout.split() == [code, str(len(lines))]
            verdict = (
                f"{len(lines)} vectors agree" if good else f"FAILED {done.stdout}{done.stderr}"
            )
            print(f"{code}, by {compiler}, on {emulator or 'this processor'}: {verdict}")
            failed |= not good
    return failed


if __name__ == "__main__":
    sys.exit(main())

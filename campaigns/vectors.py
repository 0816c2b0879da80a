"""Checks each form of the vector loops against the portable one: see vectors.c.

It runs on x86-64 Linux, and uses qemu-user for NEON and for a processor with no AVX2. qemu has no
AVX-512, so that form is checked only on a processor that has it.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import building
from checksums import PACKAGES

ROUNDS = "3000"
ARM = "qemu-aarch64"
# For each compiler: the emulator, the value of TFRIO_SIMD, and the forms that may be chosen.
NATIVE = [("", "", "avx512 avx2"), ("", "avx2", "avx2"), ("", "portable", "portable")]
BUILDS = {
    "gcc -O1 -fsanitize=address,undefined -fno-sanitize-recover=all": NATIVE,
    "clang -O3 -static": [*NATIVE, ("qemu-x86_64 -cpu core2duo", "", "portable")],
    "aarch64-linux-gnu-gcc -O3 -static": [(ARM, "", "neon")],
    "clang --target=aarch64-linux-gnu -O3 -static": [(ARM, "", "neon")],
}
SOURCE = [f"-I{building.ROOT}/src/tfrio/_core", str(Path(__file__).with_suffix(".c"))]


def main() -> int:
    for program, package in PACKAGES.items():
        building.require(program, package)
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "check")
        for compiler, runs in BUILDS.items():
            subprocess.run([*compiler.split(), *SOURCE, "-o", program], check=True)
            for emulator, cap, forms in runs:
                environment = os.environ | {"TFRIO_SIMD": cap, "ASAN_OPTIONS": "detect_leaks=0"}
                command = [*emulator.split(), program, ROUNDS]
                done = subprocess.run(command, env=environment, capture_output=True, text=True)
                form, _, rounds = done.stdout.strip().partition(" ")
                good = done.returncode == 0 and form in forms.split() and rounds == ROUNDS
                verdict = f"{rounds} inputs agree" if good else f"FAILED {done.stderr}"
                print(f"{form}, by {compiler}, on {emulator or 'this processor'}: {verdict}")
                failed |= not good
    return failed


if __name__ == "__main__":
    sys.exit(main())

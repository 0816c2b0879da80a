"""Runs tests/core on a core built with AddressSanitizer and UBSan. Arguments go to pytest."""

import subprocess
import sys

import building


def main() -> int:
    gcc = building.require("gcc", "gcc")
    library = building.build("sanitize", gcc, ["-O0", *building.SANITIZERS])
    # With the C++ library too, or the runtime could not hook the exceptions of NumPy and Arrow.
    runtimes = [
        subprocess.check_output([gcc, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libubsan.so", "libstdc++.so")
    ]
    environment = building.sanitized(library, " ".join(runtimes))
    where = [sys.executable, "-c", "import tfrio._core.decode as d; print(d.__file__)"]
    imported = subprocess.check_output(where, env=environment, text=True)
    if not imported.startswith(str(library)):
        sys.exit(f"the tests would run on {imported}, which is not the sanitized build")
    # A sanitizer's report goes straight to descriptor 2, and must not be captured.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "tests/core", *sys.argv[1:]]
    return subprocess.run(command, cwd=building.ROOT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())

"""Builds the Cython core. All other settings are in pyproject.toml."""

import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

CORE = Path("src/tfrio/_core")

extensions = [
    Extension(
        f"tfrio._core.{source.stem}",
        [source.as_posix()],
        include_dirs=[CORE.as_posix(), numpy.get_include()],
        depends=[header.as_posix() for header in sorted(CORE.glob("*.h"))],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-g0"],
    )
    for source in sorted(CORE.glob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=["src"],
        # Lengths that come from files are checked by hand against their buffers.
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "initializedcheck": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    ),
    include_package_data=False,  # or the wheel would hold the core's sources, as the sdist does
    options={"build_ext": {"parallel": 2}},
)

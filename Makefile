# Needs Python 3.11 or later, a C compiler and make; the tests also npm. All is installed in .venv.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet
CORE := $(wildcard src/tfrio/_core/*.pyx src/tfrio/_core/*.pxd src/tfrio/_core/*.h)
export PATH := $(BIN):$(abspath $(VENV))/jdk/lib/jvm/bin:$(PATH)

.PHONY: demo test lint docs bench bench-smoke crash fuzz sanitize checksums vectors package lowest cross java clean

demo: $(VENV)/built
	mkdir -p build/demo && cd build/demo && $(BIN)/python ../../examples/arrays.py
	rm -r build/demo

test: $(VENV)/built $(VENV)/tools .venv-azurite/tools java
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --timeout 300 $(ARGS)

lint: $(VENV)/built $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint src
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/built $(VENV)/tools
	$(BIN)/mkdocs build

bench: $(VENV)/built $(VENV)/tools java .venv-tfx/tools
	TFX_BSL_PYTHON=$(abspath .venv-tfx)/bin/python $(BIN)/python benchmarks/run.py $(ARGS)

# Only shows that every row still runs: ratios mean nothing at this size.
bench-smoke: $(VENV)/built $(VENV)/tools java
	$(BIN)/python benchmarks/run.py --scale 0.002 --rounds 1 > /dev/null

lowest: .venv-azurite/tools java
crash sanitize lowest: $(VENV)/built $(VENV)/tools
	$(BIN)/python campaigns/$@.py $(ARGS)

# These need nothing from .venv, so they can run while it is being installed.
checksums vectors package: .venv-build/tools
	.venv-build/bin/python campaigns/$@.py $(ARGS)

cross: .venv-build/tools
	.venv-build/bin/python -m pip install --quiet --upgrade Cython numpy setuptools uv ziglang
	.venv-build/bin/python campaigns/cross.py $(ARGS)

fuzz: $(VENV)/built $(VENV)/tools
	$(PIP) atheris
	$(BIN)/python campaigns/fuzz.py $(ARGS)

# Spark needs Java 17 or later. If there is none, it comes from conda-forge, or else from apt.
java: | $(VENV)/pyvenv.cfg
	@java -version 2>&1 | grep -Eq 'version "(1[7-9]|[2-9][0-9])' \
	|| { command -v micromamba > /dev/null && micromamba create -y -q -p $(abspath $(VENV))/jdk \
		--override-channels -c conda-forge openjdk=21; } \
	|| { root=$$([ $$(id -u) = 0 ] || echo sudo); $$root apt-get update -qq \
		&& $$root apt-get install -y -qq --no-install-recommends openjdk-17-jre-headless; } \
	|| { echo "The Spark tests need Java 17 or later: install it, and run make again."; false; }

clean:
	rm -rf $(VENV) .venv-build .venv-tfx .venv-azurite build dist src/*.egg-info src/tfrio/_core/*.so

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: pyproject.toml setup.py $(CORE) | $(VENV)/pyvenv.cfg
	$(PIP) --editable .
	touch $@

$(VENV)/tools: requirements-dev.txt | $(VENV)/built
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps 'tf_keras==2.22.*'
	touch $@

.venv-build/tools:
	$(PYTHON) -m venv .venv-build
	.venv-build/bin/python -m pip install --quiet build
	touch $@

# Azurite is Azure's own emulator of its storage.
.venv-azurite/tools:
	mkdir -p .venv-azurite
	echo '{"private": true}' > .venv-azurite/package.json
	cd .venv-azurite && npm install --silent --no-audit --no-fund --ignore-scripts azurite@3.35.0
	touch $@

# tfx-bsl, a peer in the benchmarks, pins its own TensorFlow and Arrow.
.venv-tfx/tools:
	$(PYTHON) -m venv .venv-tfx
	.venv-tfx/bin/python -m pip install --quiet tfx-bsl 'tensorflow==2.21.*'
	touch $@

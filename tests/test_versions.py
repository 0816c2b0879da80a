"""An installed library that is too old is refused when it is first used."""

import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import tfrio
from tfrio import system


def install(monkeypatch, package, version):
    monkeypatch.setitem(sys.modules, package, module := SimpleNamespace(__version__=version))
    return module


def test_the_bounds_are_those_of_the_extras():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = {line for lines in project["optional-dependencies"].values() for line in lines}
    assert {f"{name}>={lowest}" for name, lowest in system.LOWEST_VERSIONS.items()} <= declared


@pytest.mark.parametrize(
    ("url", "package", "extra"),
    [("s3://b/a", "s3fs", "s3"), ("gs://b/a", "gcsfs", "gcs"), ("az://b/a", "adlfs", "azure")],
)
def test_an_old_client_is_refused_before_it_connects(monkeypatch, url, package, extra):
    install(monkeypatch, package, "2024.9.0post1")
    message = rf"needs {package} [\d.]+ or later, not 2024.9.0post1: pip install 'tfrio\[{extra}\]'"
    with pytest.raises(ImportError, match=message):
        tfrio.write({"id": [1]}, url)


def test_an_old_spark_is_named_and_not_the_module_that_it_lacks(monkeypatch):
    install(monkeypatch, "pyspark", "3.5.1")
    with pytest.raises(ImportError, match="needs pyspark 4.0 or later, not 3.5.1"):
        tfrio.register_spark(None)


@pytest.mark.parametrize("version", ["2024.12", "2024.12.0", "2025.3.0+7.g1a2b", "0+unknown", ""])
def test_other_versions_pass(monkeypatch, version):
    assert install(monkeypatch, "gcsfs", version) is system.require("gcsfs", "gcs")

"""Each page's examples run, in order, in an empty folder."""

import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import tfrio

pytestmark = pytest.mark.framework

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M):
        if language == "python":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(compile(code, page.name, "exec"), namespace)
        for command in re.findall(r"^\$ (.*)", code, re.M) if language == "console" else ():
            done = subprocess.run(command, shell=True, capture_output=True, text=True)
            assert done.returncode == 0, (command, done.stderr)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in tfrio.__all__ if not re.search(rf"`{name}\b", text)] == []

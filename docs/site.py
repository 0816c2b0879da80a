"""For `make docs`: adds the README, the changelog, the examples and the reference."""

from pathlib import Path

from mkdocs.structure.files import File

import tfrio

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    """Add the pages that have no file of their own here."""
    pages = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in _linked_files()}
    for page, name in (("index.md", "README.md"), ("changelog.md", "CHANGELOG.md")):
        text = (ROOT / name).read_text("utf-8")
        pages[page] = text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
    pages["reference.md"] = "\n\n".join(["# Reference", *(f"::: tfrio.{n}" for n in tfrio.__all__)])
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown, **_):
    """In the site, the examples lie beside the pages."""
    return markdown.replace("](../examples/", "](examples/")


def _linked_files():
    return [ROOT / "LICENSE", *ROOT.glob("examples/*.py")]

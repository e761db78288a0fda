"""Sphinx's settings. The site's source is the whole checkout, so that links work the same there and in a repository."""

import re

from sphinx.application import Sphinx

project = html_title = "nybble"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "tests/*/README.md"]
exclude_patterns = [".*", "build", "dist", "out"]
nitpicky = True
myst_heading_anchors = 4
html_theme = "furo"
html_show_copyright = False
html_copy_source = False


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """The side bar has the pages in the order of the README's table, and then any other."""
    if name == root_doc:
        rows = "\n".join(re.findall(r"^\| \[.*", source[0], re.MULTILINE))
        pages = dict.fromkeys(re.findall(r"\((docs/[\w-]+)\.md\)", rows))
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", ":glob:", *pages, "**", "```"])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)

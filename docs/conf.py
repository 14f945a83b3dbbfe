"""Builds the manual as a site: `sphinx-build -W -c docs . build/site`.

The sources are the Markdown files as a git host shows them. What only a site needs is added as they are read.
"""

import importlib
import inspect
import re
import sys
import tomllib
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))  # this checkout's mask_tools, and not an installed one

project = "masked-rl"
release = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.viewcode"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "benchmark/README.md", "docs/*.md"]
exclude_patterns = [".*", "build", "runs", "tests", "wandb"]
myst_heading_anchors = 4
smartquotes = False  # which would turn the -- of a flag into a dash
autodoc_inherit_docstrings = False
maximum_signature_line_length = 100
html_theme = "furo"
html_show_copyright = False


def sidebar(index: str) -> str:
    """A section for each heading of the home page that has a table of pages."""
    text = "\n```{toctree}\n:hidden:\n\nREADME <../README>\n```\n"
    for section in index.split("\n## ")[1:]:
        if pages := re.findall(r"(?m)^\| \[`?(.*?)`?\]\((.*?)\.md\)", section):
            entries = "".join(f"{title} <{page}>\n" for title, page in pages)
            text += f"\n```{{toctree}}\n:hidden:\n:caption: {section.splitlines()[0]}\n\n{entries}```\n"
    return text


def api(reference: str) -> str:
    """The signature and docstring of each name and member in the reference's tables."""
    text = "\n## Signatures and docstrings\n\n```{eval-rst}\n"
    for name, members in re.findall(r"(?m)^\| `(\w+)` \|(.*?)\|", reference):
        owner = getattr(importlib.import_module("mask_tools"), name)
        kind = "class" if inspect.isclass(owner) else "function"
        text += f".. auto{kind}:: mask_tools.{name}\n\n"
        for member in re.findall(r"\w+", members):
            kind = "property" if isinstance(getattr(owner, member), property) else "method"
            text += f"   .. auto{kind}:: {member}\n"
        text += "\n"
    return text + "```\n"


def add_to_page(app: Any, page: str, source: list[str]) -> None:
    if addition := {"docs/index": sidebar, "docs/reference": api}.get(page):
        source[0] += addition(source[0])


def render_docstring(app: Any, kind: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    """Our docstrings are Markdown."""
    text = "\n".join(lines)
    text = re.sub(r"(?m)^(\S.*\n)(?=    )", r"\1\n", text)  # an indented block needs a blank line before it
    html = MarkdownIt("commonmark", {"html": False}).render(text)
    lines[:] = [".. raw:: html", "", *(f"   {line}" for line in html.splitlines()), ""] if html else []


def setup(app: Any) -> None:
    app.connect("source-read", add_to_page)
    app.connect("autodoc-process-docstring", render_docstring)

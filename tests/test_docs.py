"""Runs the Python blocks of each page, top to bottom."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_lead_somewhere(page):
    text, names = page.read_text(), {"__name__": "docs"}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(page), "exec"), names)
    for target in re.findall(r"\]\((?!http)([^)#\s]+)[^)\s]*\)", text):
        assert (page.parent / target).exists(), target

"""The code that people copy runs, and the links that they follow lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Both are shown as Python.
ANYWHERE, ON_A_GPU = "python", "py"


def blocks(page, language):
    return [block for block in BLOCK.finditer(PAGES[page]) if block[1] == language]


def run_in_order(page, language):
    namespace = {}
    for block in blocks(page, language):
        lines_above = "\n" * PAGES[page].count("\n", 0, block.start(2))  # for true line numbers
        exec(compile(lines_above + block[2], ROOT / page, "exec"), namespace)


def links(page):
    """(file, anchor) for each link into the repository."""
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", PAGES[page]))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


def anchors(file):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", file.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, ANYWHERE)])
def test_python_blocks_run_in_order(page):
    run_in_order(page, ANYWHERE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, ON_A_GPU)])
def test_gpu_blocks_run_in_order(page, cuda):
    run_in_order(page, ON_A_GPU)


def test_example(capsys):
    runpy.run_path(str(ROOT / "examples/parallel_sampling.py"))
    assert "1024 tokens shared by 8 requests" in capsys.readouterr().out


def test_links_resolve():
    broken = [
        f"{page}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(ROOT.resolve().glob("docs/*.md")) <= {file for file, _ in links("README.md")}

"""The code that people copy runs."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    str(page.relative_to(ROOT))
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES)
def test_python_blocks_run_in_order(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert blocks
    namespace = {}
    for block in blocks:
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # for true line numbers
        exec(compile(lines_above + block[1], ROOT / page, "exec"), namespace)


def test_example(capsys):
    runpy.run_path(str(ROOT / "examples/parallel_sampling.py"))
    assert "1024 tokens shared by 8 requests" in capsys.readouterr().out

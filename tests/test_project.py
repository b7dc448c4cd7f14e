"""The manual's examples run, and the folders keep their order."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = [
    "_arrays",
    "_inputs",
    "_tracing",
    "_solving",
    "_inference",
    "_resampling",
    "_modelling",
    "_sources",
    "_report",
    "_results",
    "_estimators",
    "nn",
    "classical",
    "evaluate",
    "models",
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def output_of(code):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT
    ).stdout


def test_the_readme_shows_the_quickstart_and_its_output(monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")  # as a user runs it
    (code,), (shown,) = (blocks(ROOT / "README.md", language) for language in ("python", "text"))
    assert code == (ROOT / "examples" / "quickstart.py").read_text()
    assert output_of(code) == shown


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", sorted({page.stem for page in (ROOT / "docs").glob("*.md")} - {"architecture", "scale", "speed"})
)
def test_the_examples_of_a_page_run(page):
    assert ("coverage" if page == "studies" else "std. error") in output_of(
        "\n".join(blocks(ROOT / "docs" / f"{page}.md", "python"))
    )


@pytest.mark.parametrize("folder", FOLDERS[1:])
def test_a_folder_imports_only_from_those_above_it(folder):
    for path in (ROOT / "jaxest" / folder).glob("*.py"):
        imports = [
            node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
        ]
        used = {name.split(".")[1] for name in imports if name.startswith("jaxest.")}
        assert used <= set(FOLDERS[: FOLDERS.index(folder) + 1]), path

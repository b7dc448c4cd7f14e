"""The manual's examples run, and the folders keep their order."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxest as jx

ROOT = Path(__file__).parent.parent
PAGES = list((ROOT / "docs").glob("*.md"))
FOLDERS = [
    "_arrays",
    "_inputs",
    "_tracing",
    "_solving",
    "_inference",
    "_resampling",
    "_modelling",
    "_report",
    "_sources",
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
    "page", sorted(page.stem for page in PAGES if blocks(page, "python") and page.stem != "scale")
)
def test_the_examples_of_a_page_run(page):
    assert ("coverage" if page == "studies" else "std. error") in output_of(
        "\n".join(blocks(ROOT / "docs" / f"{page}.md", "python"))
    )


@pytest.mark.parametrize("module", [jx, jx.models, jx.evaluate, jx.classical, jx.nn, jx.special])
def test_the_reference_has_every_name_with_its_arguments(module):
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    page = page.replace("...)", re.search(r"`(cov=None.*)`", page)[1] + ")").replace('"', "'")
    for name in module.__all__:
        if inspect.isfunction(value := getattr(module, name)):
            parameters = inspect.signature(value).parameters.values()
            name += str(inspect.Signature([own.replace(annotation=own.empty) for own in parameters]))
        assert re.search(rf"[`.]{re.escape(name)}[`(]", page), name


@pytest.mark.parametrize("folder", FOLDERS[1:])
def test_a_folder_imports_only_from_those_above_it(folder):
    for path in (ROOT / "jaxest" / folder).glob("*.py"):
        imports = [
            node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
        ]
        used = {name.split(".")[1] for name in imports if name.startswith("jaxest.")}
        assert used <= set(FOLDERS[: FOLDERS.index(folder) + 1]), path

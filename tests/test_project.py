import ast
import pathlib
import re
import subprocess
import sys

import pytest

import likelihax as lhx

ROOT = pathlib.Path(__file__).parents[1]
LAYERS = ["support", "engine", "inference", "densities", "models", "comparison", "interop"]


def test_imports_run_one_way():
    for path in (ROOT / "likelihax").glob("*/**/*.py"):
        layer = path.relative_to(ROOT).parts[1]
        for statement in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(statement, ast.ImportFrom) and statement.module.startswith("likelihax"):
                assert LAYERS.index(statement.module.split(".")[1]) <= LAYERS.index(layer), path


def test_every_public_name_is_exported_with_a_docstring():
    lazy = {"Classifier", "Regressor"}
    assert set(lhx.__all__) == {name for name in vars(lhx) if name[0] != "_" and name not in LAYERS} | lazy
    assert all(getattr(lhx, name).__doc__ for name in lhx.__all__)


def test_the_quickstart_runs_from_any_folder(tmp_path):
    run = subprocess.run(
        [sys.executable, ROOT / "notebooks" / "quickstart.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "check_mle: ok" in run.stdout and "10,000 fits: " in run.stdout


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_manual_run(page):
    namespace = {"__name__": "__main__"}
    for example in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(example, namespace)
    assert "lhx" in namespace

import ast
import graphlib
import pathlib
import re
import subprocess
import sys

import nbclient
import nbformat
import pytest

import likelihax as lhx
from tests import manual, public_api

ROOT = pathlib.Path(__file__).parents[1]
LAYERS = ["support", "linalg", "engine", "inference", "densities", "models", "frames", "comparison", "interop"]
ORDERS = {
    "likelihax": " ".join(LAYERS),
    "likelihax.support": "trees extras warning execution numerics inputs display",
    "likelihax.engine": "parameters status protocol hooks data objective curvature solvers verdict pipeline results "
    "setup run",
    "likelihax.frames": "formula encoding naming factors design snapshot record after arrangement summary table "
    "frame_fit fit_frame",
}


@pytest.mark.parametrize("package", ORDERS)
def test_imports_run_one_way(package):
    folder, order = ROOT.joinpath(*package.split(".")), ORDERS[package].split()
    for path in (path for path in folder.rglob("*.py") if path != folder / "__init__.py"):
        layer = path.relative_to(folder).with_suffix("").parts[0]
        for imported in re.findall(rf"^from {package}(?:\.| import )(\w+)", path.read_text("utf-8"), re.MULTILINE):
            assert order.index(imported) <= order.index(layer), path


def imported_names(path):
    """Each dotted name that a file imports or imports from, also inside a function or for types alone."""
    for statement in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            assert not statement.level, f"{path} has a relative import"
            yield statement.module
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


def test_no_files_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("likelihax/**/*.py")}
    imports = {module: paths.keys() & imported_names(path) for module, path in paths.items()}
    assert "likelihax.engine.results.report" in imports["likelihax.engine.results.fit"]
    graphlib.TopologicalSorter(imports).prepare()  # A CycleError names the files.


def test_every_public_name_is_exported_with_a_docstring():
    lazy = {"Classifier", "Regressor"}
    assert set(lhx.__all__) == {name for name in vars(lhx) if name[0] != "_" and name not in LAYERS} | lazy
    assert all(getattr(lhx, name).__doc__ for name in lhx.__all__)


def test_the_public_api_is_the_one_that_was_promised():
    assert public_api.lines() == (ROOT / "tests" / "public_api.txt").read_text("utf-8").splitlines()


def test_the_site_builds_strictly_with_every_public_name_in_its_reference(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    anchors = set(re.findall(r'id="likelihax\.([\w.]+)"', (tmp_path / "reference.html").read_text("utf-8")))
    assert not set(lhx.__all__) - anchors
    # The members are listed by hand, so a new one could be left out.
    shown = {anchor.rpartition(".")[2] for anchor in anchors}
    promised = {re.match(r"\w+", member)[0] for name in lhx.__all__ for member in public_api.entry(name)[1]}
    assert not promised - shown
    assert (tmp_path / "search" / "search_index.json").exists()


def test_the_links_in_the_manual_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", page.read_text("utf-8"))
        ):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, (page.name, anchor)


def test_the_quickstart_runs_from_any_folder(tmp_path):
    command = [sys.executable, ROOT / "notebooks" / "quickstart.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "check_mle: ok" in run.stdout and "10,000 fits: " in run.stdout


@pytest.mark.usefixtures("cheap_processes")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run_without_a_warning_and_are_stored_with_their_outputs(path, tmp_path, monkeypatch, request):
    def pictures(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert not [output for output in outputs if "Warning" in output.get("text", "") or "ename" in output]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, 4)
    assert all(cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    stored = pictures(notebook)
    if any("LIKELIHAX_DATA" in cell.source for cell in notebook.cells):
        monkeypatch.setenv("LIKELIHAX_DATA", str(request.getfixturevalue("data_folder").resolve()))
    monkeypatch.delenv("MPLBACKEND")
    assert pictures(nbclient.execute(notebook, cwd=str(tmp_path))) == stored


def test_without_extras_the_core_works_and_the_rest_names_its_extra():
    program = """
import sys
sys.modules.update(dict.fromkeys(["formulaic", "matplotlib", "narwhals", "pandas", "sklearn"]))
from likelihax import *
result = fit(Gaussian(), None, [0, 2], stderr=False)
for feature in (result.to_frame, result.plot, lambda: Classifier(GDA()), lambda: fit_frame(GDA(), "y ~ x", None)):
    try:
        feature()
    except ImportError as error:
        print(error)
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r"likelihax\[(\w+)\]", run.stdout) == ["frames", "plots", "sklearn", "frames"], run.stderr


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_manual_print_what_is_shown(page, capsys):
    namespace = {"__name__": "__main__"}
    for code, shown in manual.examples(page.read_text("utf-8")):
        exec(code, namespace)
        printed = capsys.readouterr().out
        assert manual.agree(shown, printed), f"{page.name} shows:\n{shown}\nbut its example prints:\n{printed}"
    assert "lhx" in namespace


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("mean  1.25 [ 0.  -3.1]", "mean 1.26 [-0. -3.1]\n", True),
        ("-151.46679 3.09e-61", "-151.46702 3.1e-61", True),
        ("CONVERGED (newton, 7 steps)", "CONVERGED (newton, 8 steps)", True),
        ("mean 1.25", "mean 1.27", False),
        ("mean 1.25", "mean -1.25", False),
        ("mean 1.25", "mean nan", False),
        ("rate 3.", "rate 4.", False),
        ("3.09e-61", "3.09e-60", False),
        ("observations 10000", "observations 10001", False),
        ("CONVERGED", "SINGULAR", False),
        ("", "1.0", False),
    ],
)
def test_shown_output_may_differ_only_by_rounding(shown, printed, expected):
    assert manual.agree(shown, printed) == expected

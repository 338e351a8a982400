"""Runs what the docs show: snippets, docstring examples, quick experiments, and notebooks."""

import doctest
import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import own_models
import pytest
from PIL import Image
from shape_checks import public_members, public_names

from jaxrobust.cli import main
from jaxrobust.models.onnx.operators import OPERATORS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
DOCSTRINGS = {value.__name__: inspect.cleandoc(value.__doc__ or "") for _, value in public_names()}
IN_THE_STUDY = "nine_to_zero", "digit_distortion", "tradeoff", "robust_logistic"


def snippets(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The models and data that the docs suppose you have."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests" / "data" / "onnx" / "mlp-script-any.onnx", "model.onnx")
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (10, 16, 12, 3), np.uint8)
    ):
        Path(f"images/{index % 5}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{index % 5}/{index}.png")
    shutil.copytree("images/0", "photos")
    own_models.write_pipeline_and_table()


@pytest.mark.examples
@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets(page, users_folder):
    names = {"__name__": "__main__"}
    if any("hf:" in code for _, code in snippets(page)):
        pytest.importorskip("torch")
        pytest.importorskip("transformers")
        # A folder of that name takes the place of the hub.
        own_models.hub_model(Path("microsoft/resnet-50"))
        names |= own_models.module_and_tensors()
    for language, code in snippets(page):
        if language == "python":
            exec(code, names)
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            if program == "jaxrobust":
                assert main(arguments) == 0
            elif program == "python":
                subprocess.run([sys.executable, ROOT / arguments[0], *arguments[1:]], check=True)
                assert all(Path(f"runs/quick/{name}.png").exists() for name in IN_THE_STUDY)
            else:
                assert program == "pip", "CI's own install and test_cli's demo cover these lines"


@pytest.mark.examples
@pytest.mark.parametrize("name", ["mimic_queries", "transform_certificates", "certificate_errors"])
def test_experiment_runs_and_resumes(name, tmp_path):
    command = [sys.executable, ROOT / "experiments" / f"{name}.py", "--out", tmp_path]
    subprocess.run(command, check=True)
    results = json.loads((tmp_path / "quick" / f"{name}.json").read_text())
    steps = {path: path.stat().st_mtime_ns for path in tmp_path.glob("quick/steps/*")}
    subprocess.run(command, check=True)
    assert json.loads((tmp_path / "quick" / f"{name}.json").read_text()) == results
    assert steps == {path: path.stat().st_mtime_ns for path in steps} != {}


@pytest.mark.examples
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_draws(path, tmp_path):
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_every_public_name_has_a_docstring_and_a_place_in_the_reference():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = re.findall(r"^::: (\S+)", pages, re.MULTILINE)
    shown = {id(v) for name, v in public_names() if {name, name.rpartition(".")[0]} & set(listed)}
    for name, value in public_names():
        assert id(value) in shown, name
        assert not (value.__doc__ or f"{value.__name__}(").startswith(f"{value.__name__}("), name
        for _, member, _ in public_members(value) if inspect.isclass(value) else ():
            assert member == "__call__" or inspect.getdoc(getattr(value, member)), (name, member)


@pytest.mark.examples
@pytest.mark.parametrize("name", [name for name, text in DOCSTRINGS.items() if ">>>" in text])
def test_docstring_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], {}, name, None, 0)
    assert not doctest.DocTestRunner().run(example).failed


def test_the_docs_list_the_onnx_operators():
    section = (ROOT / "docs" / "onnx.md").read_text().rpartition("cannot.")[2].partition("ONNX")[0]
    listed = set(re.findall(r"\b[A-Z]\w+", section)) - {"From"}
    assert listed == {name.rpartition(".")[2] for name in OPERATORS}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link

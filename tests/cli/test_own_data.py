"""The commands on tables, on photographs without labels, and on each other's results."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skl2onnx import to_onnx
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from toys import STORED

import jaxrobust as jrb
from jaxrobust.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

CANCER = load_breast_cancer()
COLUMNS = ["<script>", "=1+1", *CANCER.feature_names[2:].tolist()]
PHOTO_MODEL = STORED / "onnx" / "mlp-script-any.onnx"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        found, printed = main(shlex.split(line)), capsys.readouterr()
        assert found == status, printed
        return printed.err if status else printed.out

    return run


@pytest.fixture
def pipelines(cli):
    with open("cancer.csv", "w", newline="") as file:
        rows = zip(CANCER.data.tolist(), CANCER.target_names[CANCER.target], strict=True)
        csv.writer(file).writerows([[*COLUMNS, "diagnosis"], *([*x, y] for x, y in rows)])
    kinds = {"mlp": MLPClassifier(32, max_iter=999, random_state=0), "linear": LogisticRegression()}
    for name, kind in kinds.items():
        kinds[name] = make_pipeline(StandardScaler(), kind)
        kinds[name].fit(CANCER.data, CANCER.target_names[CANCER.target])
        proto = to_onnx(kinds[name], CANCER.data[:1].astype("f4"))
        Path(f"{name}.onnx").write_bytes(proto.SerializeToString())
    return kinds


@pytest.fixture
def photos(cli):
    Path("photos").mkdir()
    for row, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 16, 12, 3), "u1")):
        Image.fromarray(pixels).save(f"photos/{row}.png")


TABLE = "--data cancer.csv --label diagnosis"


def test_a_scaler_and_mlp_are_audited_exactly_in_one_command(cli, pipelines):
    threat = "--eps 0.25 --eps-unit std --freeze 'worst area' =1+1 --bounds 0:"
    printed = cli(f"audit mlp.onnx {TABLE} {threat} --out mlp")
    summary, found = json.loads(Path("mlp/audit.json").read_text()), np.load("mlp/examples.npz")
    assert summary["clean_accuracy"] == pipelines["mlp"].score(
        CANCER.data, CANCER.target_names[CANCER.target]
    )
    assert 0.3 < summary["certified_accuracy"] == summary["unbroken_accuracy"] < 0.95
    moves = found["x_adv"] - found["x"]
    assert not moves[:, [1, COLUMNS.index("worst area")]].any()
    assert (np.abs(moves) <= 0.250001 * CANCER.data.std(axis=0)).all()
    assert found["x_adv"].min() >= 0
    labels = np.array(summary["class_names"])[found["y"]]
    assert (pipelines["mlp"].predict(found["x_adv"].astype(float)) != labels).all()
    assert "up to 0.25 standard deviations (features: 2 frozen)" in printed

    page = Path("mlp/report.html").read_text()
    assert "<script>" not in page
    assert all(text in page for text in ("&lt;script&gt;", "mlp.onnx", "never moved: =1+1, worst"))
    header, *rows = csv.reader(Path("mlp/changes.csv").read_text("utf-8-sig").splitlines())
    assert header[2:4] == ["<script>", "'=1+1"]
    np.testing.assert_array_equal(np.float32(rows)[:, 2:], moves)


def test_feature_options_give_the_closed_form_and_audits_compare(cli, pipelines):
    scaler, linear = pipelines["linear"]
    slopes, leads = (
        np.abs(linear.coef_[0] / scaler.scale_),
        pipelines["linear"].decision_function(CANCER.data),
    )
    leads = np.where(CANCER.target == 0, leads, -leads)
    audit = f"{TABLE} --no-report --json --feature-eps =1+1=9 'worst texture=31/2'"
    summary = json.loads(cli(f"audit linear.onnx {audit} --out linear"))
    robust = leads > 9 * slopes[1] + 15.5 * slopes[COLUMNS.index("worst texture")]
    assert (
        summary["certified"] == robust.sum() == 569 - summary["broken"] - summary["misclassified"]
    )
    other = json.loads(cli(f"audit mlp.onnx {audit} --out mlp --name '<b>mlp'"))

    (group,) = json.loads(cli("compare linear mlp/audit.json --json --out both.html"))["threats"]
    assert [row["certified"] for row in group["audits"]] == [
        summary["certified"],
        other["certified"],
    ]
    ahead = "linear.onnx" if summary["certified"] > other["certified"] else "<b>mlp"
    assert group["findings"][0].startswith(f"{ahead} is proved more robust")
    assert "&lt;b&gt;mlp" in Path("both.html").read_text()
    assert "already exists" in cli("compare linear mlp --out both.html", 1)
    shutil.copytree(STORED / "audit-version1", "old")
    assert "may be false" in cli("compare old old/audit.json")
    assert "different data" in cli("compare linear old", 1)
    assert "at least two" in cli("compare linear", 1)
    assert "not an audit" in cli("compare linear cancer.csv", 1)


def test_table_options_that_cannot_be_met_are_named(cli, pipelines):
    for options, cause in [
        (TABLE, "needs --eps or --feature-eps"),
        ("--data cancer.csv --eps 1", "row 2, column 'diagnosis'"),
        (f"{TABLE} --eps 1 --freeze age", "no column 'age'"),
        (f"{TABLE} --feature-eps =1+1", "write NAME=NUMBER"),
        (
            f"{TABLE} --eps 1 --bounds data 'mean area=0:9'",
            "'mean area' ranges over [143.5, 2501.0]",
        ),
        ("--eps 1 --freeze age", "--freeze applies to tables only"),
    ]:
        assert cause in cli(f"attack linear.onnx {options}", 1)


def test_without_labels_every_output_speaks_of_stability(cli, photos):
    given = f"{PHOTO_MODEL} --data photos --class-names ant,bee,cat,dog,eel"
    printed = cli(f"audit {given} --eps 2/255,0.5 --effort quick --out audit")
    assert "up to 2/255" in printed
    pages = [path.read_text() for path in Path("audit").glob("*/report.html")]
    assert all('<td class="name">2/255</td>' in page and "audit of all 6" in page for page in pages)
    others = (
        "attack {} --out a.npz",
        "certify {} --sigma 0.1 --samples 99",
        "mimic {} --method square --max-queries 3",
    )
    for text in printed, *pages, cli("compare audit"), *(cli(o.format(given)) for o in others):
        assert "stability, not accuracy" in text
        assert "accuracy" not in text.replace("stability, not accuracy", "")
    summary = json.loads(Path("audit/eps-0.5/audit.json").read_text())
    assert (summary["measures"], summary["class_names"][1]) == ("stability", "bee")
    assert not any("accuracy" in key for key in summary)
    assert (
        np.load("a.npz")["measures"]
        == np.load("audit/eps-0.5/examples.npz")["measures"]
        == "stability"
    )
    assert "has no labels" in cli("train --data photos --out net", 1)


def test_saved_images_are_in_the_ball_and_still_adversarial(cli, photos):
    command = f"attack {PHOTO_MODEL} --data photos --json --save-images"
    summary = json.loads(cli(f"{command} found --eps 40.5/255"))
    model, clean = jrb.load_model(PHOTO_MODEL), jrb.load_dataset("photos")
    saved = jrb.load_dataset("found", model=model)
    rows = [int(Path(name).name.partition("-")[0]) for name in saved.file_names]
    assert len(rows) == summary["images_saved"] > 0
    assert len(rows) + summary["images_lost_to_rounding"] == round(
        6 - 6 * summary["robust_stability"]
    )
    assert np.rint(255 * np.abs(saved.x - clean.x[rows]).max()) == 40
    np.testing.assert_array_equal(saved.y, jrb.predict(model, clean.x[rows]).argmax(axis=1))
    assert jrb.accuracy(model, saved.x, saved.y) == 0
    assert "new or empty folder" in cli(f"{command} found --overwrite", 1)

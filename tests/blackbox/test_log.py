"""The query log: nothing is paid for twice, and every total agrees with the teacher's own count."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from scipy import special
from teachers import HOLDOUT, Counting, X, Y, logits_of, raising, top
from toys import STORED, mlp

import jaxrobust as jrb
from jaxrobust import blackbox

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

THREAT, PUBLISHED = jrb.Linf(0.1), blackbox.Published(2, 3, train_steps=10)
QUOTA = {"fail_at": 5, "failure": raising(ConnectionError("quota"))}


def square(teacher, max_queries=20, **options):
    options = {"x": X, "y": Y, "threat": THREAT, "log": "log", **options}
    return blackbox.square_attack(teacher, max_queries=max_queries, **options)


def mimic(teacher, **options):
    return jrb.model_mimic(teacher, X, Y, THREAT, HOLDOUT, 20, **options)


RUNS = {
    "shared": mimic,
    "published": lambda teacher, **options: mimic(teacher, method=PUBLISHED, **options),
    "decision": lambda teacher, **options: blackbox.decision_attack(
        teacher, X, None, jrb.L2(), 60, holdout=HOLDOUT, **options
    ),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_resumes(run, form, failure, kind):
    whole, first, second = Counting(form), Counting(form, 5, failure), Counting(form)
    expected = run(whole, log=None)
    with pytest.raises(kind) as stop:
        run(first, log="log")
    assert stop.value.partial.total_queries == len(first.rows)
    result = run(second, log="log", resume=True)
    for name in "x_adv", "success", "distance", "queries", "transferred":
        np.testing.assert_array_equal(getattr(result, name), getattr(expected, name))
    sent = np.concatenate([first.rows, second.rows])
    assert result.total_queries == len(sent) == len(whole.rows) + result.lost_queries
    logged = blackbox.read_log("log")
    np.testing.assert_array_equal(logged.x, sent)
    assert logged.answers.count(None) == result.lost_queries
    # Once finished, it needs no teacher at all.
    assert run(raising(AssertionError()), log="log", resume=True).total_queries == len(sent)
    return result.lost_queries, len(first.batches[-1])


@pytest.mark.parametrize("form", [special.softmax, np.argmax, top(2)])
def test_an_interrupted_run_pays_again_only_for_the_call_that_was_cut(form):
    lost, cut = assert_resumes(square, form, raising(KeyboardInterrupt()), blackbox.Interrupted)
    assert lost == cut


def test_only_the_unusable_answer_of_a_batch_is_asked_again():
    def spoil(answers):
        return np.vstack([answers[:1] * np.nan, answers[1:]])

    assert assert_resumes(square, special.softmax, spoil, blackbox.TeacherError)[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_every_method_resumes_to_the_same_result(name):
    lost, cut = assert_resumes(RUNS[name], top(2), QUOTA["failure"], blackbox.TeacherError)
    assert lost == cut


@pytest.mark.slow
def test_a_killed_command_resumes_and_its_total_is_the_teachers_own():
    Path("service.py").write_text(
        "import os, pathlib, signal\n"
        "def ask(x):\n"
        "    bill = pathlib.Path('bill')\n"
        "    with bill.open('a') as file:\n"
        "        file.write('.' * len(x))\n"
        "    if bill.stat().st_size - len(x) < 400 <= bill.stat().st_size:\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n"
        "    return (x[:, 0] > x[:, 1]).astype(int)\n"
    )
    np.savez("data.npz", x=X)
    words = "mimic service:ask --method decision --norm l2 --data data.npz --max-queries 60"
    command = [sys.executable, "-m", "jaxrobust", *words.split(), "--holdout", "0", "--log", "log"]
    assert subprocess.run(command).returncode == -9
    printed = subprocess.check_output([*command, "--resume", "--json"], text=True)
    assert f'"lost_queries": 12, "total_queries": {Path("bill").stat().st_size},' in printed


@pytest.mark.slow
def test_answers_that_a_shorter_search_never_reaches_are_still_judged():
    long, short = (blackbox.Published(rounds, 3, train_steps=10) for rounds in (5, 1))
    first = mimic(Counting(), method=long, log="log")
    second = mimic(raising(AssertionError()), method=short, log="log", resume=True)
    assert list(map(len, second.examples)) == list(map(len, first.examples))
    assert (second.total_queries, second.lost_queries) == (first.total_queries, 0)


def test_the_budget_may_rise():
    teacher = Counting()
    square(teacher, 5)
    result = square(teacher, 20, resume=True)
    assert len(teacher.rows) == result.total_queries == square(Counting(), log=None).total_queries


def test_logged_queries_stand_where_the_search_now_proposes_others():
    first, second = Counting(**QUOTA), Counting()
    with pytest.raises(blackbox.TeacherError):
        square(first)
    result = square(second, resume=True, initial_share=1.0)
    assert result.total_queries == len(first.rows) + len(second.rows)
    assert result.lost_queries == len(first.batches[-1])
    np.testing.assert_array_equal(logits_of(result.x_adv).argmax(axis=1) != Y, result.success)


def test_a_log_of_version_1_opens_and_resumes():
    shutil.copy(STORED / "queries-version1.sqlite", "log")
    logged, teacher = blackbox.read_log("log"), Counting(top(2))
    assert logged.target[:12].tolist() == list(range(12))
    np.testing.assert_array_equal(logged.x[:12], X)
    assert logged.answers[0] == pytest.approx(top(2)(logits_of(X), 1)[0], 1e-5)
    result = square(teacher, resume=True)
    assert result.total_queries == len(logged.x) + len(teacher.rows)
    assert result.lost_queries == logged.answers.count(None) > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"resume": False}, "already exists"),
        ({"x": X / 2}, "different x"),
        ({"y": None}, "different y"),
        ({"target": 1}, "different target"),
        ({"threat": jrb.Linf(0.2)}, "different threat"),
        ({"threat": jrb.L2(0.1)}, "different threat"),
        ({"seed": 1}, "different seed"),
        ({"max_queries": 3}, "max_queries=4, which may only rise"),
    ],
)
def test_another_run_leaves_the_log_alone(options, cause):
    square(Counting(), 4)
    before, teacher = Path("log").read_bytes(), Counting()
    with pytest.raises(jrb.InputError, match=cause):
        square(teacher, **{"resume": True, **options})
    assert (Path("log").read_bytes(), teacher.batches) == (before, [])


@pytest.mark.parametrize(
    "model",
    [lambda seed: mlp([6, 3], seed), lambda seed: jrb.nets.FC((6,), 3, rngs=nnx.Rngs(seed))],
)
def test_a_model_with_other_weights_is_not_given_the_old_answers(model):
    square(model(0), 2)
    assert square(model(0), 2, resume=True).total_queries > 0
    with pytest.raises(jrb.InputError, match="different model"):
        square(model(1), 2, resume=True)


def test_two_runs_never_share_a_log():
    def teacher(x):
        with pytest.raises(jrb.InputError, match="locked"):
            square(Counting(), resume=True)
        return logits_of(x)

    assert square(teacher, 2).total_queries == 24


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("PRAGMA user_version = 2", "format version 2.*upgrade"),
        ("PRAGMA application_id = 0", "not a jaxrobust query log"),
        (None, "malformed"),
    ],
)
def test_foreign_and_damaged_files_are_refused_and_kept(statement, cause):
    square(Counting())
    if statement is None:
        Path("log").write_bytes(Path("log").read_bytes()[:9000])
    else:
        with closing(sqlite3.connect("log")) as database:
            database.execute(statement)
    before = Path("log").read_bytes()
    for use in lambda: square(Counting(), resume=True), lambda: blackbox.read_log("log"):
        with pytest.raises(jrb.InputError, match=cause):
            use()
    assert Path("log").read_bytes() == before

import tracemalloc
from dataclasses import dataclass

import chex
import numpy as np
import pytest
from trainees import ADAM, ROBUST, X, Y, custom, logistic, weights

import jaxrobust as jrb
from jaxrobust.training.sharded import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

PAIRS = list(zip(X, Y, strict=True))


@dataclass
class Made:
    """Examples that exist only while they are read."""

    count: int

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return {"image": np.full(6, row % 256, np.uint8), "label": row % 2}


def batches_of(source, monkeypatch, **options):
    seen, step = [], Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda own, *batch: seen.append(batch) or step(own, *batch))
        jrb.train(logistic(), source, **options)
    return np.array([np.rint(x[:, 0] * 255) for x, _, _ in seen], int)


def test_each_epoch_has_every_example_in_an_order_of_its_own(monkeypatch):
    a, again, other = (
        batches_of(Made(50), monkeypatch, epochs=2, batch_size=16, seed=seed).reshape(2, 64)
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(np.sort(a[:, :50]), [range(50)] * 2)
    np.testing.assert_array_equal(a, again)
    assert len({tuple(order) for order in [*a, *other]}) == 4


def test_whole_batches_train_as_arrays_do():
    streamed, loaded = (
        jrb.train(logistic(), *data, optimizer=ADAM, epochs=5) for data in ([PAIRS], [X, Y])
    )
    chex.assert_trees_all_close(weights(streamed), weights(loaded), atol=1e-5)


@pytest.mark.parametrize("epochs_before", [0.5, 1, 1.75])
def test_a_stream_resumes_to_the_same_weights(tmp_path, monkeypatch, epochs_before):
    options = {"objective": ROBUST, "optimizer": ADAM, "epochs": 3, "batch_size": 16}
    unbroken, step = jrb.train(custom(), PAIRS, **options), Trainer.step
    options |= {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0, "resume": True}

    def dying_step(trainer, *batch):
        if trainer.state.step == 4 * epochs_before:
            raise KeyboardInterrupt
        return step(trainer, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", dying_step)
        with pytest.raises(KeyboardInterrupt):
            jrb.train(custom(), PAIRS, **options)
    with pytest.raises(jrb.InputError, match="data"):
        jrb.train(custom(), PAIRS[::-1], **options)
    chex.assert_trees_all_equal(weights(jrb.train(custom(), PAIRS, **options)), weights(unbroken))


def test_ten_times_the_data_takes_no_more_memory():
    def peak(count):
        tracemalloc.start()
        jrb.train(logistic(), Made(count), optimizer=ADAM, epochs=1, batch_size=250)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(250)  # Compiles.
    # One 8-byte index for each further example would be 360 kB.
    assert peak(50_000) < peak(5_000) + 150_000


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        ((X[0] + 1, 0), "row 199 .* outside the bounds"),
        ((X[0] * np.nan, 0), "row 199 .* not finite"),
        ((X[0], 2), "row 199 .* from 0 to 1"),
        ((X[0, :5], 0), "different shapes"),
        ({"pixels": X[0]}, "row 199 is neither"),
    ],
)
def test_a_bad_example_is_named_wherever_it_is(example, cause):
    with pytest.raises(jrb.InputError, match=cause):
        jrb.train(
            logistic(), [*(PAIRS * 4)[:199], example], objective=ROBUST, optimizer=ADAM, epochs=1
        )

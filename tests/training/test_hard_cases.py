"""Tables that have broken similar tools."""

import numpy as np
import pytest

from ldr.data.io.reader import read_table
from ldr.evaluation.scores import evaluate
from tests.support import fit, log_loss, table

# `map` trains as `laplace` does, and numeric labels have the same heads under all three.
POSTERIORS = "laplace", "variational"


def scores(frame, **settings):
    model = fit(frame, **settings).fitted
    result = model.predict(frame)
    assert np.isfinite(result[["prediction", "std", "lower", "upper"]]).all(axis=None)
    return evaluate(model, read_table(frame)).overall


def degenerate_tasks():
    frame = table()
    frame.loc[frame["task"] == "t0", "label"] = 0
    frame.loc[frame["task"] == "t1", "label"] = 1
    frame.loc[frame["task"] == "t2", "label"] = (frame["x1"] > 0).astype(int)  # separable
    frame.loc[frame["task"] == "t3", ["x1", "x2", "colour", "label"]] = [1.0, 1.0, "red", 1]
    return frame.drop(range(81, 100))  # t4 keeps one row


def awkward_features():
    frame, rng = table(), np.random.default_rng(0)
    return frame.assign(
        x1=1e6 * frame["x1"],
        x2=1e-6 * frame["x2"],
        collinear=3 * frame["x2"],
        constant=1.0,
        of_the_task=np.repeat(rng.standard_normal(12), 20),
        absent=np.where(frame["task"] == "t0", np.nan, rng.standard_normal(240)),
    )


LEARNABLE = {
    "degenerate tasks": degenerate_tasks(),
    "awkward features": awkward_features(),
    "identical tasks": table(1, 480).assign(task=np.arange(480) // 60),
    "one task": table(1, 200),
    "fewer tasks than features": table(2, 100),
    "one row a task": table(12, 80).assign(task=range(960)),
    "a thousand levels": table(40, 100).assign(
        code=[f"c{i // 4}" for i in np.random.default_rng(0).permutation(4000)]
    ),
}


@pytest.mark.parametrize("posterior", POSTERIORS)
@pytest.mark.parametrize("case", LEARNABLE)
def test_it_still_beats_a_coin(case, posterior):
    assert scores(LEARNABLE[case], posterior=posterior)["log_loss"] < 0.62


@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
@pytest.mark.parametrize("hyperposterior", ["point", "sampled"])
def test_every_sharing_learns_under_both_hyperposteriors(sharing, hyperposterior):
    frame = table(6, 80)
    model = fit(frame, sharing=sharing, hyperposterior=hyperposterior, covariance="full").fitted
    assert log_loss(model, frame) < 0.55


def test_a_table_with_no_features_learns_each_tasks_rate(rng):
    rates = np.repeat([0.1, 0.9] * 6, 20)
    frame = table()[["task", "split"]].assign(label=(rng.random(240) < rates).astype(int))
    assert np.abs(fit(frame).fitted.predict(frame)["prediction"] - rates).mean() < 0.1


@pytest.mark.parametrize(
    ("posterior", "steps"),
    [pytest.param("laplace", 1300, marks=pytest.mark.slow), ("variational", 200)],
)
def test_rare_positives_keep_their_base_rate(posterior, steps):
    """Laplace heads overstate the rate under a wide prior, so theirs needs a full run to narrow."""
    frame = table(40, 100).assign(label=np.random.default_rng(1).random(4000) < 0.01)
    rate = frame.loc[frame["split"] == "train", "label"].mean()
    overall = scores(frame, steps=steps, posterior=posterior, draws=24)
    assert overall["mean_prediction"] == pytest.approx(rate, rel=0.25)


def with_signal():
    frame = table(12, 40)
    return frame, np.repeat(np.linspace(-1, 1, 12), 40) * frame["x1"] + frame["x2"]


@pytest.mark.parametrize("kind", ["heavy-tailed", "counts"])
def test_awkward_numeric_labels_still_give_their_mean(kind, rng):
    frame, signal = with_signal()
    mean = 3 * signal if kind == "heavy-tailed" else np.exp(2 + signal / 2)
    labels = mean + rng.standard_t(2, 480) if kind == "heavy-tailed" else rng.poisson(mean)
    model = fit(frame.assign(label=labels), steps=150).fitted
    errors = (model.predict(frame)["prediction"] - mean)[frame["split"] == "test"]
    assert errors.abs().mean() < 0.3 * mean.std()


@pytest.mark.parametrize(
    "settings",
    [
        {"hyperposterior": "point", "steps": 300},
        pytest.param({"hyperposterior": "sampled", "steps": 2400}, marks=pytest.mark.slow),
    ],
    ids=["point", "sampled"],
)
def test_nearly_noiseless_labels_in_float32(settings):
    frame, signal = with_signal()
    frame["label"] = np.float32(signal + 1e-6 * np.random.default_rng(0).standard_normal(480))
    overall = scores(frame, **settings)
    assert overall["log_loss"] < -3 and overall["rmse"] < 0.01 * signal.std()

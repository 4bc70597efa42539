import numpy as np
import pandas as pd
import pytest
import torch

from ldr.data.io.reader import read_table
from ldr.errors import LDRError
from ldr.evaluation.scores import evaluate
from ldr.nn.prior import ModelPrior
from ldr.planning import advice, fisher, simulation
from ldr.planning.forecast import MULTIPLES, Forecast, forecast, too_thin
from ldr.planning.simulation import Linearised
from ldr.ragged.tasks import Tasks
from tests.support import fit, network, table


def test_risks_are_those_of_the_joint_posterior_over_all_weights():
    tasks, a, b, rows = 3, 2, 4, [5, 2, 3]
    sample, query = (
        Linearised(*(torch.rand(tasks, m, *last).double() for last in ([a], [b], [])))
        for m in (6, 4)
    )

    def joint(part, task):
        own = torch.zeros(part.own.shape[1], tasks, a).double()
        own[:, task] = part.own[task]
        return (
            torch.cat([own.flatten(1), part.shared[task]], 1) * part.curvature[task, :, None] ** 0.5
        )

    design = torch.cat([joint(sample, task)[: rows[task]] for task in range(tasks)])
    covariance = torch.linalg.inv(design.T @ design + torch.eye(tasks * a + b))
    each = [
        (joint(query, t) @ covariance * joint(query, t)).sum(1).log1p() / 2 for t in range(tasks)
    ]
    found = fisher.risks(sample, query, torch.tensor(rows), torch.ones(tasks), [1], [0])
    expected = np.average(torch.stack(each).mean(1), weights=rows)
    assert float(found.own + found.shared) == pytest.approx(expected)
    assert float(found.b) == pytest.approx(b - float(covariance[-b:, -b:].trace()))


def test_with_many_rows_the_risk_is_baxters_a_plus_b_over_n():
    n, m, a, b = 50, 1e5, 3, 40
    sample, query = (
        Linearised(
            *(torch.randn(20, 400, k).double() for k in (a, b)), torch.ones(20, 400).double()
        )
        for _ in range(2)
    )
    found = fisher.risks(sample, query, torch.full([20], m), torch.full([20], n / 20), [1, 4], [0])
    assert (float(found.a), float(found.b)) == pytest.approx((a, b), abs=0.01)
    expected = [[(a + b / (n * i)) / (2 * m * j) for j in (1, 4)] for i in (1, 4)]
    assert (found.own + found.shared).numpy() == pytest.approx(np.array(expected), rel=0.05)


@pytest.mark.parametrize(("directions", "tolerance"), [(1000, 1e-6), (120, 0.25)])
def test_slopes_give_the_prior_covariance_of_logits(monkeypatch, directions, tolerance):
    monkeypatch.setattr(simulation, "_MOST_DIRECTIONS", directions)
    model = network(8, 20, 2, likelihood="gaussian")
    prior = ModelPrior(model, tuple(range(8)), 1).double()
    weights = prior.weights(torch.randn(1, prior.size).double())
    weights["head.factor"] *= 0
    names = [name for name in weights if name.startswith("ldr.") or name == "head.mean"]
    spreads, x = {k: torch.rand_like(weights[k]) for k in names}, torch.randn(1, 6, 8).double()

    def logits(*steps):
        w1, b1, w2, b2, mean = (
            (weights[k] + spreads[k] * step)[0] for k, step in zip(names, steps, strict=True)
        )
        return ((x[0] @ w1 + b1).tanh() @ w2 + b2).tanh() @ mean[:2] + mean[2]

    parts = torch.autograd.functional.jacobian(logits, tuple(0 * s for s in spreads.values()))
    exact = torch.cat([part.flatten(1) for part in parts], 1)
    found = simulation.linearise(model, weights, spreads, x, torch.Generator()).shared[0]
    assert torch.dist(found @ found.T, exact @ exact.T) < tolerance * (exact @ exact.T).norm()


def test_made_up_tasks_keep_the_real_ones_sizes_and_differences():
    lengths = np.r_[np.full(999, 4), 50_000]
    rows, copies = simulation.sizes(lengths, 96)
    assert (copies.sum(), rows @ copies) == pytest.approx((1000, lengths.sum()), rel=0.03)

    owners, rng = np.repeat(np.arange(200), 3), np.random.default_rng(0)
    inputs = torch.stack([torch.randn(200)[owners], torch.randn(600)], 1)
    source = simulation.Inputs(Tasks.group(inputs, inputs[:, 0], owners, 200), True, rng)
    made, _ = source.sample(50, 100, rng)
    assert made.std(1).mean(0).tolist() == pytest.approx([0, 1], abs=0.1)


def test_a_mixed_models_forecast_matches_its_closed_form_and_a_refit():
    """With an intercept for each task, the loss is log(1 + 1 / (m + noise^2 / spread^2)) / 2."""
    rng, task = np.random.default_rng(0), np.repeat(np.arange(400), 28)
    place = np.tile(np.arange(28), 400)
    frame = pd.DataFrame({"task": task, "label": rng.normal(rng.normal(0, 2, 400)[task])})
    frame["split"] = np.where(place < 8, "train", "test")
    gaussian = {"likelihood": "gaussian"}
    few, many = (fit(x, 150, gaussian, features=0).fitted for x in (frame[place >= 6], frame))
    found, rows = forecast(few, read_table(frame)), read_table(frame)
    value, lower, upper = found.change(1, 4)
    assert value == pytest.approx((np.log1p(1 / 8.25) - np.log1p(1 / 2.25)) / 2, rel=0.05)
    before, after = (evaluate(model, rows).overall["log_loss"] for model in (few, many))
    assert lower < after - before < upper < 0
    assert found.change(4, 1).value == pytest.approx(0, abs=1e-3)
    assert found.dimensions()[0].value == pytest.approx(2 / 2.25, abs=0.03)
    assert 1 < found.labels_needed().value < 2 and found.change(1, 1) == (0, 0, 0)


class Recurrent(torch.nn.GRU):
    def forward(self, rows):
        return super().forward(rows[None])[0][0]


@pytest.mark.parametrize(
    "settings",
    [
        {"sharing": "soft", "covariance": "full"},
        {"hyperposterior": "point", "hyperprior": "flat", "posterior": "map"},
        {"backbone": "mlp"},
        {"backbone": torch.nn.Sequential(torch.nn.Linear(5, 2), torch.nn.BatchNorm1d(2))},
        {"backbone": Recurrent(5, 2)},
    ],
    ids=["soft", "point", "mlp", "own", "recurrent"],
)
def test_every_kind_of_shared_model_gains_from_more_data(settings, monkeypatch):
    monkeypatch.setattr("ldr.planning.forecast._TASKS", 4)
    found = forecast(fit(table(), 20, **settings).fitted, read_table(table()))
    assert found.change(4, 4).value < found.change(4, 1).value < found.change(2, 1).value < 0


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (table(tasks=3, rows=80), "4 tasks"),
        (table(tasks=5), "100 training rows"),
        (table(tasks=120, rows=1), "one row"),
        (table().assign(label=np.arange(240) < 3), "rarer label"),
    ],
)
def test_thin_data_gets_no_forecast(frame, reason):
    assert reason in too_thin(fit(frame, 2).fitted)


def test_models_without_a_forecast_are_refused():
    with pytest.raises(LDRError, match="sharing=none"):
        too_thin(fit(table(), 2, sharing="none").fitted)
    with pytest.raises(LDRError, match="classes"):
        too_thin(fit(table().drop(columns="label"), 2, data={"classes": "task"}).fitted)


def baxters(n=20, m=10, a=2, b=400):
    rows = 2 * m * np.array(MULTIPLES)
    shared = b / np.outer(n * np.array(MULTIPLES), rows)
    return Forecast(n, m, [], a / rows[None], shared[None], None, None, None)


@pytest.mark.parametrize("task", [0.5, 5, 8, 1000])
def test_a_budget_is_spent_as_a_full_search_would_spend_it(task):
    def loss(more):
        return (2 + 400 / (20 + more)) / (2 * (10 + min((150 - more * task) / (20 + more), 150)))

    purchase = advice.best_purchase(baxters(), advice.Prices(task, 1, 150))
    best = min(map(loss, range(int(150 // task) + 1)))
    assert purchase.change.value == pytest.approx(best - 1.1, abs=1e-3)
    assert purchase.cost == pytest.approx(150)


def test_the_advice_follows_the_prices():
    def said(*prices):
        return advice.recommendation(
            baxters(), advice.best_purchase(baxters(), advice.Prices(*prices))
        )

    assert "20 more tasks" in said(1, 100, 20) and "more rows for" in said(1000, 1, 200)
    assert "3 more tasks" in said(0.1, 100, 0.3) and "no further than 16" in said(1, 1, 1e9)
    assert "neither" in said(10, 10, 1)
    assert advice.task_worth(baxters()) == pytest.approx(10 * 20 / 22)
    assert advice.best_purchase(baxters(), advice.Prices(1, 1, 1e9)).cost < 1e5

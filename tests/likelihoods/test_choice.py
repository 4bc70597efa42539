"""What `auto` chooses and warns of, and the labels and settings that are refused."""

import numpy as np
import pandas as pd
import pytest

from ldr import LDRError, TaskDataModule
from ldr.cli import main
from tests.support import fit, prepared, table

RNG = np.random.default_rng(7)
ROWS = table().drop(columns="split").assign(n=20, days=2.5, died=[0, 1, 1] * 80, w=1.0)
CONSTANT = ["n", "days", "w"]  # which would draw a warning as features
Z = (ROWS["x1"] + RNG.standard_normal(240)).to_numpy()
WORDS = np.array(["low", "mid", "High"])[np.digitize(Z, [-1, 1])]
COUNTS = RNG.poisson(np.exp(1 + Z / 2)).clip(max=20)


def with_cell(values, cell):
    return [cell if row == 6 else value for row, value in enumerate(values)]


@pytest.mark.parametrize(
    ("labels", "settings", "name"),
    [
        (Z > 0, {}, "bernoulli"),
        (Z, {}, "student"),
        (Z, {"likelihood": "auto_gaussian"}, "gaussian"),
        (Z > 0, {"likelihood": "auto_gaussian"}, "bernoulli"),
        (WORDS, {}, "categorical"),
        (np.where(Z < 0.5, "none", WORDS), {}, "categorical"),
        (WORDS, {"levels": ["low", "mid", "high"]}, "ordinal"),
        (pd.Categorical(WORDS, ["low", "mid", "High"], ordered=True), {}, "ordinal"),
        (COUNTS, {"trials": "n"}, "binomial"),
        (COUNTS, {"exposure": "days"}, "negative_binomial"),
        (np.exp(Z), {"event": "died"}, "weibull"),
    ],
)
def test_auto_chooses_without_a_warning(labels, settings, name, caplog):
    dataset = prepared(ROWS.assign(label=labels), ignore=CONSTANT, **settings)
    assert dataset.schema.likelihood.name == name and dataset.chosen_as and not caplog.text
    roles = {settings.get(role) for role in ("trials", "exposure", "event")}
    assert roles.isdisjoint(feature.name for feature in dataset.schema.features)


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (np.exp(Z), ["skewed amount", "likelihood=lognormal"]),
        (COUNTS, ["counts", "negative_binomial", "poisson"]),
        (np.digitize(Z, [-1, 1]), ["class codes", "likelihood=categorical"]),
        (1 + np.digitize(Z, [-1, 0, 1, 2]), ["1 to 5", "ratings", "likelihood=ordinal"]),
        (with_cell((Z > 0).astype(int), -99), ["row 7: '-99'", "bernoulli"]),
        (with_cell((Z > 2.5).astype(int), -99), ["row 7: '-99'"]),
        (with_cell((Z > 0).astype(int), 9), ["row 7: '9'", "bernoulli"]),
        (10 * np.digitize(Z, [-1, 1]), ["3 values", "class codes"]),
        (np.where(ROWS["task"] < "t11", 1000, 1) * (50 + Z), ["its own centre and scale"]),
        (with_cell(Z, 9999), ["row 7: '9999.0' is far"]),
        (with_cell(50 + Z, 9999), ["row 7: '9999.0' is far"]),
    ],
)
def test_auto_says_what_numbers_look_like(labels, words, caplog):
    prepared(ROWS.assign(label=labels), ignore=CONSTANT, likelihood="gaussian")
    assert not caplog.text
    prepared(ROWS.assign(label=labels), ignore=CONSTANT)
    (message,) = caplog.messages
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"label": with_cell(COUNTS, -1)}, {"exposure": "days"}, "row 7: '-1' is not a whole"),
        ({"label": with_cell(COUNTS, 21)}, {"trials": "n"}, "row 7: '21' .* the row's trials"),
        ({"n": with_cell(ROWS["n"], 2.5)}, {"trials": "n"}, "'n', row 7: '2.5' is not a whole"),
        ({"n": with_cell(ROWS["n"], 0), "label": 1}, {"trials": "n"}, "'n', row 7: '0'"),
        ({"days": with_cell(ROWS["days"], 0)}, {"exposure": "days"}, "'days', row 7.*above zero"),
        ({"days": with_cell(ROWS["days"], None)}, {"exposure": "days"}, "'days', row 7"),
        ({"label": with_cell(np.exp(Z), 0)}, {"event": "died"}, "row 7: '0.0' .* above zero"),
        ({"died": with_cell(ROWS["died"], 2)}, {"event": "died"}, "'died', row 7: '2' is not 1"),
        ({"died": 0, "label": np.exp(Z)}, {"event": "died"}, "every training time is censored"),
        ({"w": with_cell(ROWS["w"], -1)}, {"weight": "w"}, "'w', row 7: '-1.0' is not a weight"),
        ({"w": with_cell(ROWS["w"], "heavy")}, {"weight": "w"}, "row 7: 'heavy' is not a weight"),
        ({"w": with_cell(ROWS["w"], None)}, {"weight": "w"}, "'w', row 7"),
        ({"label": with_cell(WORDS, "?!")}, {"levels": ["low", "mid", "high"]}, "row 7: '\\?!'"),
        ({"label": WORDS}, {"likelihood": "ordinal"}, "cannot tell the order.*data.levels"),
        ({"label": WORDS}, {"levels": ["low", "LOW", "mid"]}, "names a level twice"),
        ({"label": WORDS}, {"levels": ["low", "mid", "high", "NA"]}, "'NA' means a missing"),
        (
            {"label": WORDS},
            {"likelihood": "categorical", "levels": ["low", "mid", "x"]},
            "with likelihood=categorical and",
        ),
        ({}, {"likelihood": "categorical"}, "at least 3 levels"),
        ({}, {"likelihood": "binomial"}, "data.trials"),
        ({}, {"likelihood": "student", "exposure": "days"}, "poisson or negative_binomial"),
        ({}, {"trials": "n", "event": "died"}, "data.event is for likelihood=lognormal or weibull"),
        ({}, {"likelihood": "poisson", "levels": [0, 1, 2]}, "data.levels is for"),
        ({}, {"trials": "n", "positive": "1"}, "data.positive needs"),
        ({}, {"weight": "label"}, "another role"),
        ({}, {"weight": "wieght"}, "no column 'wieght'"),
        ({}, {"weight": "w", "features": ["x1", "w"]}, "data.features lists 'w'"),
        ({}, {"classes": "colour", "weight": "w"}, "takes no data.weight"),
        ({}, {"classes": "colour", "levels": ["a", "b", "c"]}, "data.levels"),
        ({}, {"labels": ["n", "days"], "event": "died"}, "its own data.event"),
    ],
)
def test_a_mistake_is_refused_by_its_row_or_its_key(columns, settings, message):
    with pytest.raises(LDRError, match=message):
        prepared(ROWS.assign(**columns), **settings)


def test_rows_that_count_for_nothing_are_skipped_and_events_may_be_words():
    rows = ROWS.assign(label=with_cell(COUNTS, 0), n=with_cell(ROWS["n"], 0), w=[0] + [1] * 239)
    assert prepared(rows, trials="n", weight="w").unlabelled == 2
    times = ROWS.assign(label=np.exp(Z))
    for spelt in (ROWS["died"] == 1, ROWS["died"].map({0: "No", 1: "yes"})):
        found = prepared(times.assign(died=spelt), event="died").train.extras["event"]
        assert found.tolist() == ROWS["died"].tolist()


def test_later_tables_need_an_exposure_but_no_trials_or_weights(caplog):
    rows = ROWS.assign(label=COUNTS)
    counts = fit(rows, 5, {"exposure": "days", "weight": "w"}).fitted
    with pytest.raises(LDRError, match=r"no column 'days'(.|\n)*data.exposure"):
        counts.predict(rows.drop(columns="days"))
    counts.adapt(rows.drop(columns="w").assign(task="new"))
    assert "no column 'w', so each row weighs 1" in caplog.text
    assert set(counts.adapt(rows).report["status"]) == {"unchanged"}
    assert set(counts.adapt(rows.assign(days=3)).report["status"]) == {"updated"}

    with pytest.raises(LDRError, match=r"trained with data\.exposure"):
        counts.schema.for_table(counts.schema.read(rows), exposure="")
    with pytest.raises(LDRError, match=r"trained without data\.trials"):
        counts.schema.for_table(counts.schema.read(rows), trials="n")

    shares = fit(rows, 5, {"trials": "n"}).fitted
    of_twenty, of_any = shares.predict(rows), shares.predict(rows.drop(columns="n"))
    assert of_twenty["prediction"].equals(of_any["prediction"])
    assert (of_twenty["std"] > of_any["std"]).all()
    assert "no column 'n', so the intervals are for the probability" in caplog.text
    for none in (None, 0):
        mixed = shares.predict(rows.assign(n=with_cell(ROWS["n"], none)))
        pd.testing.assert_frame_equal(mixed, pd.concat([of_twenty[:6], of_any[6:7], of_twenty[7:]]))
    assert not TaskDataModule(rows, init=counts, weight="").dataset.train.extras.keys() & {"weight"}


def test_a_typo_among_two_words_and_heavy_weights_draw_warnings(caplog):
    prepared(
        ROWS.assign(label=with_cell(np.where(Z > 0, "yes", "no"), "yse"), w=5000),
        weight="w",
        ignore=CONSTANT,
    )
    typo, weights = caplog.messages
    assert "row 7: 'yse'" in typo and "average 5,000" in weights


def test_successes_past_seven_digits_still_train():
    rows = ROWS.assign(label=with_cell(COUNTS, 20_000_003), n=with_cell(ROWS["n"], 20_000_003))
    assert fit(rows, 5, {"trials": "n"}).fitted.predict(rows)["prediction"][6] > 0.99


def test_levels_keep_their_spelling_and_numbers_stay_numbers():
    words = fit(ROWS.assign(label=WORDS), 5).fitted.predict(ROWS)
    assert set(words["prediction"]) <= set(WORDS) and "probability_High" in words
    rows = ROWS.assign(label=np.array([-5, 2, 10])[np.digitize(Z, [-1, 1])])
    ratings = fit(rows, 5, {"likelihood": "ordinal"}).fitted.predict(ROWS)
    assert list(ratings)[5:8] == ["probability_-5", "probability_2", "probability_10"]
    assert set(ratings[["prediction", "lower", "upper"]].stack()) == {-5, 2, 10}


@pytest.mark.parametrize(
    ("words", "name"), [([], "student"), (["experiment=mixed_model"], "gaussian")]
)
def test_the_command_says_what_auto_chose(words, name, capsys):
    ROWS.assign(label=Z).to_csv("rows.csv", index=False)
    assert main(["train", "data.path=rows.csv", "trainer.max_steps=2", *words]) == 0
    assert f"auto chose likelihood={name}, as the labels are numbers" in capsys.readouterr().out

from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ldr.cli import main


def test_bounds_writes_tables_figures_and_events_and_keeps_them(capsys):
    words = ["bounds", "family=threshold", "n=[3,10]", "repeats=30", "particles=64", "out=out"]
    assert main(words) == 0 and "ball volumes" in capsys.readouterr().out
    results = pd.read_csv("out/results.csv")
    assert list(results)[:5] == ["n", "lower", "information", "upper", "stderr"]
    assert results.eval("lower < upper").all() and Path("out/bounds.png").stat().st_size > 5000
    events = EventAccumulator("out/tensorboard").Reload()
    assert [e.value for e in events.Scalars("lower")] == pytest.approx(results["lower"].tolist())
    assert set(events.Tags()["images"]) == {"bounds", "j", "entropic"}
    assert main(words) == 2 and "overwrite=true" in capsys.readouterr().err
    Path("out/rows.csv").write_text("mine")
    assert main(["curves", "experiment=task_prior", "size=2", "out=out", "overwrite=true"]) == 0
    assert {path.stem for path in Path("out").glob("*.csv")} == {
        "results",
        "slopes",
        "distances",
        "rows",
    }


def test_curves_compares_the_three_learners():
    assert main(["curves", "n=[2]", "m=[3,10]", "network=[1,1,1]", "repeats=2", "out=out"]) == 0
    slopes, results = pd.read_csv("out/slopes.csv"), pd.read_csv("out/results.csv")
    assert list(slopes)[:5] == ["learner", "n", "predicted", "measured", "stderr"]
    assert slopes["learner"].tolist() == ["hierarchical", "independent", "known_prior"]
    assert (results.groupby("learner")["cumulative"].diff().dropna() > 0).all()
    assert len(list(Path("out").glob("*.png"))) == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bounds family=dice", "family must be one of coin, threshold, gaussian"),
        ("bounds n=[0,5]", "n must be one or more increasing whole numbers"),
        ("bounds n=[10000000]", "at most 100,000"),
        ("bounds size=3", "takes no size"),
        ("curves experiment=x", "one of task_prior, gaussian_mean, ldr_network"),
        ("curves m=[100]", "m must be 2 or more"),
        ("curves m=[10,100] fit_from=50", "at most 10"),
        ("curves experiment=task_prior m=[1,2]", "has no m. It takes n, size"),
        ("curves preset=short", "one of default, long"),
    ],
)
def test_an_impossible_request_is_refused_with_the_choices(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()

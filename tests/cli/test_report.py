import base64
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ldr.cli import main
from ldr.cli.dashboard import _binnable
from tests.browser import Page, browse
from tests.support import table

SCRIPT = "<script>alert(1)</script>"
NAMES = {
    "t0": SCRIPT,
    "t1": '"><img src=x onerror=alert(1)>',
    "t2": "$\\x{$ 東京\x1b",
    "t3": "a\tb\nc",
}
FRAME = table(tasks=10, rows=24).replace({"task": NAMES})
BRIEF = ["trainer.max_steps=30", "model.hidden=4", "model.features=2", "hyperposterior.draws=4"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    FRAME.to_csv(home / "tasks.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        assert (
            main(["train", "data.path=tasks.csv", "data.holdout_tasks=[t9]", "out=run", *BRIEF])
            == 0
        )
        assert main(["evaluate", "run=run", "data.path=tasks.csv", "out=scores"]) == 0
    return home


def test_a_browser_shows_names_as_text_and_draws_the_figures(home):
    report = home / "scores/report.html"
    page = Page(browse(report, "--dump-dom", "--screenshot=page.png", "--window-size=1100,2200"))
    assert SCRIPT in page.text and NAMES["t1"] in page.text
    images = [attributes["src"] for tag, attributes in page.elements if tag == "img"]
    assert len(images) == 4 and all(source.startswith("data:image/svg") for source in images)
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.elements}
    drawings = [ElementTree.fromstring(base64.b64decode(x.partition(",")[2])) for x in images]
    assert SCRIPT[:10] in "".join(drawings[2].itertext())
    pixels = (255 * imread("page.png")[..., :3]).round()
    assert (pixels == [0x1F, 0x6F, 0xB2]).all(-1).sum() > 1000  # only the figures have this blue


def test_the_report_and_the_tables_beside_it_agree(home):
    metrics = json.loads((home / "scores/metrics.json").read_text())
    tasks, html = pd.read_csv(home / "scores/tasks.csv"), (home / "scores/report.html").read_text()
    assert SCRIPT not in html and metrics["verdict"] in Page(html).text
    assert list(metrics["methods"]) == ["ldr", "base_rate", "pooled", "separate", "mixed", "trees"]
    for name, method in metrics["methods"].items():
        column = tasks["log_loss" if name == "ldr" else f"{name}_log_loss"]
        value, lower, upper = method["log_loss"].values()
        assert lower < value < upper and f"{value:.3f}" in html
        assert np.average(column, weights=tasks["rows"]) == pytest.approx(value)


@pytest.mark.parametrize(
    ("rows", "words", "said"),
    [
        (FRAME, ["data.split="], "These scores are in-sample"),
        (FRAME[FRAME["split"] == "test"].head(1), [], "no training rows"),
        (FRAME, ["baselines=false"], "left the baselines out"),
    ],
)
def test_the_report_says_what_it_could_not_do(home, rows, words, said):
    rows.to_csv("rows.csv", index=False)
    assert main(["evaluate", f"run={home}/run", "data.path=rows.csv", "out=scores", *words]) == 0
    assert said in Page(Path("scores/report.html").read_text()).text
    metrics = Path("scores/metrics.json").read_text()
    assert "NaN" not in metrics and json.loads(metrics)["methods"]["ldr"]["log_loss"]["value"] > 0


@pytest.mark.parametrize(
    ("frame", "words", "methods"),
    [
        (table(numeric=True), ["sharing=none"], 6),
        (table().drop(columns=["task", "label"]), ["data.classes=colour"], 3),
        (table().drop(columns="task").eval("other = 1 - label"), ["data.labels=[label,other]"], 6),
        (table(tasks=1)[["task", "split", "label"]], ["model.features=0"], 6),
    ],
    ids=["numbers", "classes", "wide", "no features"],
)
def test_every_layout_gets_a_report(frame, words, methods):
    frame = pd.concat(
        [frame, pd.DataFrame({"task": ["t0"], "x1": "pending"}).filter(frame)]
    )  # no label
    frame.to_csv("rows.csv", index=False)
    assert main(["train", "data.path=rows.csv", "out=run", *BRIEF, *words]) == 0
    assert main(["evaluate", "run=run", "data.path=rows.csv", "out=scores"]) == 0
    found = json.loads(Path("scores/metrics.json").read_text())["methods"]
    assert len(found) == methods and all(m["log_loss"]["value"] < 5 for m in found.values())


@pytest.mark.parametrize(("command", "name"), [("evaluate", "report.html"), ("plan", "plan.png")])
def test_a_users_file_is_not_replaced(home, command, name, capsys):
    Path(name).write_text("mine")
    assert main([command, f"run={home}/run", f"data.path={home}/tasks.csv", "out=."]) == 2
    assert "overwrite=true" in capsys.readouterr().err and Path(name).read_text() == "mine"


def test_tensorboard_has_the_whole_dashboard(home):
    folder = home / "run/tensorboard"
    events = EventAccumulator(str(folder)).Reload()
    tags = events.Tags()
    assert {"calibration/test", "holdout/few_shot", "features/in_use"} == set(tags["images"])
    assert {"tasks/rows", "tasks/evidence_per_row", "tasks/test_log_loss"} <= set(
        tags["histograms"]
    )
    assert events.PluginTagToContent("custom_scalars") and events.PluginTagToContent("hparams")
    lines = (folder / "00000/heads/metadata.tsv").read_text().splitlines()
    assert len(lines) - 1 == len(np.loadtxt(folder / "00000/heads/tensors.tsv")) == 9
    assert all(line.count("\t") == 2 for line in lines) and lines[1].startswith(SCRIPT)


@pytest.mark.parametrize("values", [[0.7, np.nextafter(0.7, 1)], [1e18], [0.7, np.inf]])
def test_any_scores_make_a_histogram(values):
    assert np.histogram(_binnable(pd.Series(values)), bins=30)[0].sum() == len(values)

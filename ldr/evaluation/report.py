"""One HTML file that needs no other, and runs no script."""

import base64
import io
import warnings
from importlib.resources import files

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from ldr.data.table import Table
from ldr.errors import counted, printable
from ldr.evaluation import diagnostics, figures
from ldr.evaluation.comparison import Comparison
from ldr.evaluation.scores import Scores
from ldr.fitted.state import ModelState

START = "<!DOCTYPE html>\n<!-- ldr evaluate -->"

_FEWEST_LISTED, _MOST_LISTED = 10, 25


def render(
    model: ModelState, table: Table, scores: Scores, comparison: Comparison, run: str
) -> str:
    """The report's HTML."""
    inputs = diagnostics.probe(model, model.schema.layout.examples(table).table)
    by_task = comparison.by_task
    if "gain" in by_task:
        ranked = by_task.dropna(subset="gain").sort_values(
            ["worse", "gain"], ascending=[False, True]
        )
    else:
        ranked = by_task.sort_values("log_loss", ascending=False).assign(worse=False)
    worse = pd.Index(ranked["task"][ranked["worse"]])
    places = diagnostics.task_map(model, inputs, worse[:_MOST_LISTED])
    variances = diagnostics.feature_variances(model, inputs)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"text": printable, "count": counted, "image": _image}
    template = files("ldr.evaluation").joinpath("report.html").read_text(encoding="utf-8")
    return START + environment.from_string(template).render(
        run=run,
        source=table.source,
        overall=scores.overall,
        comparison=comparison,
        likelihood=model.schema.likelihood,
        unit="label" if model.schema.layout.shares_rows else "row",
        listed=ranked.head(min(max(len(worse), _FEWEST_LISTED), _MOST_LISTED)).to_dict("records"),
        ranked=len(ranked),
        worse=len(worse),
        behind=int((by_task["gain"] < 0).sum()) if "gain" in by_task else None,
        calibration=figures.calibration(model.schema.likelihood.calibration(scores.rows)),
        by_size=figures.by_size(by_task),
        task_map=figures.task_map(places, worse),
        laid_out=(len(places), len(model.tasks)),
        features=figures.features(variances) if len(variances) else None,
        in_use=(diagnostics.features_in_use(variances), len(variances)),
    )


def _image(figure: Figure) -> str:
    """SVG's text is drawn by the browser, which has the fonts for any task's name."""
    buffer = io.BytesIO()
    style = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ldr"})
    with style, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()

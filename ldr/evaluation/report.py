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
from ldr.evaluation import anatomy, figures
from ldr.evaluation.comparison import Comparison
from ldr.evaluation.scores import Scores
from ldr.fitted.contents import Contents

START = "<!DOCTYPE html>\n<!-- ldr evaluate -->"

_FEWEST_LISTED, _MOST_LISTED = 10, 25


def render(model: Contents, table: Table, scores: Scores, comparison: Comparison, run: str) -> str:
    inputs = anatomy.probe(model, model.schema.roles.examples(table).table)
    by_task = comparison.by_task
    if "gain" in by_task:
        ranked = by_task.dropna(subset="gain").sort_values(
            ["worse", "gain"], ascending=[False, True]
        )
    else:
        ranked = by_task.sort_values("log_loss", ascending=False).assign(worse=False)
    worse = pd.Index(ranked["task"][ranked["worse"]])
    places = anatomy.layout(model, inputs, worse[:_MOST_LISTED])
    variances = anatomy.feature_variances(model, inputs)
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
        numeric=model.schema.label.likelihood == "gaussian",
        unit="label" if model.schema.roles.layout == "wide" else "row",
        listed=ranked.head(min(max(len(worse), _FEWEST_LISTED), _MOST_LISTED)).to_dict("records"),
        ranked=len(ranked),
        worse=len(worse),
        behind=int((by_task["gain"] < 0).sum()) if "gain" in by_task else None,
        calibration=figures.calibration(scores.rows, model.schema.label.likelihood),
        by_size=figures.by_size(by_task),
        layout=figures.layout(places, worse),
        laid_out=(len(places), len(model.tasks)),
        features=figures.features(variances) if len(variances) else None,
        in_use=(anatomy.features_in_use(variances), len(variances)),
    )


def _image(figure: Figure) -> str:
    """SVG's text is drawn by the browser, which has the fonts for any task's name."""
    buffer = io.BytesIO()
    style = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ldr"})
    with style, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()

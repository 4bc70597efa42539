"""Reports as single HTML files that need no other, and run no script."""

import base64
import io
import warnings
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ldr import wording
from ldr.errors import counted, printable

BLUE, RED, GREY = "#1f6fb2", "#c0392b", "#999999"


def render(package: str, start: str, **values: Any) -> str:
    """The package's report.html, which extends page.html, after the text that marks its kind."""

    def source(name: str) -> str:
        home = "ldr" if name == "page.html" else package
        return files(home).joinpath(name).read_text(encoding="utf-8")

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"text": printable, "count": counted, "image": _image}
    environment.filters |= {"number": wording.number, "like": wording.like, "short": wording.short}
    return start + environment.get_template("report.html").render(**values)


def blank(x: str, y: str, size: tuple[float, float] = (4.8, 3.5)) -> tuple[Figure, Axes]:
    """A figure with these titles on its axes, which are never read as mathematics."""
    figure = Figure(size, layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def label(text: object, most: int = 20) -> str:
    """A user's text on one line of so many characters, for a figure."""
    line = printable(str(text)).replace("\n", " ")
    return line if len(line) <= most else line[: most - 3] + "..."


def _image(figure: Figure) -> str:
    """SVG's text is drawn by the browser, which has the fonts for any task's name."""
    buffer = io.BytesIO()
    style = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ldr"})
    with style, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()

"""`ldr export`."""

from pathlib import Path

from ldr.cli import inputs, terminal
from ldr.cli.folders import check_replaceable, output_path
from ldr.cli.settings import Export, UsesRun
from ldr.errors import listing
from ldr.export import require_extra, write_onnx

_HEADER_BYTES = 64


def run(config: Export) -> None:
    """Write a run as one ONNX file."""
    require_extra()
    out = output_path(config.out, "export")
    if out.is_dir() or not out.suffix:
        out /= "model.onnx"
    if out.exists():
        check_replaceable(out, config.overwrite or _is_ours(out), None)
    model = inputs.model(UsesRun(config.run, config.backbone, solver="torch"))
    description = write_onnx(model, out, config.level)

    terminal.item("Wrote", f"{out} ({out.stat().st_size / 1e6:,.1f} MB)")
    title = "Inputs"
    for kind in ("string", "float64"):
        if names := [x["name"] for x in description["inputs"] if x["type"] == kind]:
            terminal.item(title, f"{kind}: {listing(names)}")
            title = ""
    terminal.item("Outputs", listing(description["outputs"]))
    terminal.item("", f"Each prediction is {description['prediction']}.")
    terminal.item("", f"lower and upper are the ends of a {100 * config.level:g}% interval.")
    for entry in description["inputs"]:
        if entry["name"] != entry["column"]:
            terminal.item("", f"The column {entry['column']!r} is the input {entry['name']!r}.")


def _is_ours(path: Path) -> bool:
    """Or empty. An ONNX file begins with its version in two bytes, and then its producer's name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    return not start or start[2:].startswith(b"\x12\x03ldr")

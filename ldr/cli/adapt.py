"""`ldr adapt`."""

import json
import shlex
import time
from dataclasses import replace
from pathlib import Path

from ldr.cli import folders, inputs, sources, terminal
from ldr.cli.compose import to_yaml
from ldr.cli.settings import Adapt
from ldr.errors import check_choice, listing
from ldr.evaluation.scores import score
from ldr.files import expand
from ldr.fitted.adaptation import MODES, adapt
from ldr.fitted.format import write_model
from ldr.inference import kernels

_LISTED_TASKS = 10


def run(config: Adapt) -> None:
    """Adapt a run to a table, and write the result as a new run."""
    check_choice("mode", config.mode, MODES)
    out = folders.output_path(config.out, "adapt")
    with folders.held(out):
        folders.restore(out)
        folders.check_free(out, config.overwrite, config.data.path)
        _adapt(config, out)


def _adapt(config: Adapt, out: Path) -> None:
    model = inputs.model(config).to(config.device)
    table, reading = inputs.table(model, config.data)
    kernels.USED.clear()
    with terminal.progress_bars() as bar:
        started = time.perf_counter()
        adapted, reporter = adapt(model, table, reading, config.mode, bar("Solving heads"))
        report = reporter()
        seconds = time.perf_counter() - started
        metrics = {"adapted": report["status"].value_counts(sort=False).to_dict()}
        test = reading.layout.examples(table).by_split().get("test")
        if test is not None:
            scored = replace(adapted, schema=adapted.schema.with_layout(reading.layout))
            metrics = score(scored, test, "test", False).overall | metrics
    tables = [*sources.of_run(expand(config.run)), sources.Source.given(config.data)]
    texts = {
        folders.CONFIG: to_yaml(replace(config, out=str(out))),
        folders.REPORT: terminal.as_csv(report.reset_index()),
        folders.METRICS: json.dumps(metrics, indent=2) + "\n",
        folders.SOURCES: sources.to_json(tables, out),
    }
    with folders.adapting(out, expand(config.run), texts):
        write_model(adapted, out)

    counts = ", ".join(f"{count:,} {status}" for status, count in metrics["adapted"].items())
    terminal.item("Tasks", f"{counts}, in {seconds:.2g} s; the model has {len(adapted.tasks):,}")
    for task, row in report.head(_LISTED_TASKS).iterrows():
        evidence = f", {row['rows']:,} rows, log evidence {row['evidence']:.1f}" * (row["rows"] > 0)
        terminal.item("", f"{listing([task])}: {row['status']}{evidence}")
    if test is not None:
        terminal.scores(metrics)
    terminal.solver(kernels.USED)
    terminal.item("Report", str(out / folders.REPORT))
    terminal.item("Run", str(out))
    predict = ["ldr", "predict", f"run={out}", f"data.path={config.data.path}"]
    terminal.item("Next", shlex.join(predict + terminal.overrides("backbone", config.backbone)))

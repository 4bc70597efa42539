"""`ldr evaluate`."""

from dataclasses import replace

from ldr import devices
from ldr.cli import inputs, reports, terminal
from ldr.cli.folders import output_path
from ldr.cli.settings import Evaluate
from ldr.errors import LDRError, check_seed
from ldr.evaluation import report
from ldr.evaluation.comparison import NO_BASELINES, alone, compare
from ldr.evaluation.scores import evaluate, in_units_of


def run(config: Evaluate) -> None:
    """Score a run beside the baselines, and write the report."""
    check_seed(config.seed)
    device = devices.named(config.device)
    if config.data.time and not config.baselines:
        raise LDRError("data.time is for a baseline, and baselines=false leaves those out.")
    out = output_path(config.out, "evaluate")
    reports.check(out, reports.OF_SCORES, config.overwrite, config.data.path)
    # The split is still read when every row is scored, to tell whether any were trained on.
    every_row = config.data.split == ""
    model = inputs.model(config)
    table, reading = inputs.table(model, replace(config.data, split=config.data.split or None))
    if config.data.time is not None:
        reading = replace(reading, time=config.data.time or None)
    model = in_units_of(replace(model, schema=reading), table)
    with terminal.progress_bars() as bar:
        scores = evaluate(model.to(device), table, every_row, bar("Scoring"))
        terminal.scores(scores.overall)
        if config.baselines:
            comparison = compare(model, table, scores, config.seed, bar("Baselines"))
        else:
            comparison = alone(model, scores, NO_BASELINES)
    html = report.render(model, table, scores, comparison, config.run)
    reports.summarise(comparison)
    reports.write(out, reports.of_scores(scores.overall | comparison.to_json(), comparison, html))

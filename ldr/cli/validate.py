"""`ldr validate`."""

from ldr.cli import fitting, inputs, reports, summary, terminal
from ldr.cli.folders import output_path
from ldr.cli.settings import Validate
from ldr.settings import check
from ldr.training.cross_validation import CrossValidation
from ldr.training.module import LDRModule

_PREDICTIONS = "predictions.csv"
_OUTPUTS = reports.OF_SCORES | {_PREDICTIONS: "row,task,fold,"}


def run(config: Validate) -> None:
    """Train and score each fold, and write the report."""
    check(config.trainer, "trainer.")
    out = output_path(config.out, "validate")
    reports.check(out, _OUTPUTS, config.overwrite, getattr(config.data, "path", None))
    table, settings, _ = fitting.data_settings(config)
    backbone = inputs.backbone(config.model.backbone, "model.backbone", config.seed)
    module = LDRModule(**fitting.module_settings(config) | {"backbone": backbone})
    plan = CrossValidation(table, settings, module, config, config.trainer)
    summary.data(plan.dataset, fitting.SOURCES.get(config.data.name))
    terminal.paragraph("Folds", plan.description)
    with terminal.progress_bars() as bar:
        found = plan.run(bar("Training"))
    terminal.scores(found.metrics, "Held out")
    summary.convergence(found.convergence, config.hyperposterior.name)
    reports.summarise(found.comparison)
    predictions = found.predictions
    csv = predictions.to_csv(
        index=False, lineterminator="\n", quoting=terminal.quoting(predictions)
    )
    texts = reports.of_scores(found.metrics, found.comparison, found.report())
    reports.write(out, texts | {_PREDICTIONS: csv})

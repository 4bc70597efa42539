"""The usual methods that the model is compared with. docs/baselines.md says what each one is."""

from ldr.evaluation.baselines.results import Baseline, Baselines
from ldr.evaluation.baselines.rows import Rows

__all__ = ["Baseline", "Baselines", "Rows"]

"""Each setting of the library, declared once with its type, default, allowed values and meaning.

The command line's config groups and the estimators inherit from these classes, and `LDRModule` and
`TaskDataModule` take their signatures from them. Nothing heavy is imported here.
"""

import inspect
import os
from collections.abc import Callable
from copy import copy
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from typing import Any, Concatenate, ParamSpec

from ldr.errors import LDRError, check_at_least, check_choice, check_seed
from ldr.likelihoods import AUTO, LIKELIHOODS

P = ParamSpec("P")

MISSING_TASK = ("refuse", "skip")


def setting(default: Any, about: str, **rules: Any) -> Any:
    """A field of a class of settings. Its `rules` may be:

    Args:
        choices: The values that it may take.
        least: Its smallest value.
        saved: Whether a model records it, for a later run to inherit.
        verbatim: Whether it holds paths or column names, which bypass Hydra's override grammar.
    """
    return field(default=default, metadata={"about": about, **rules})


def declared(settings: type, name: str) -> Any:
    """A setting of another class, for a class that has it too."""
    return copy(next(entry for entry in fields(settings) if entry.name == name))


def verbatim(default: Any, about: str) -> Any:
    """A setting that holds paths or column names."""
    return setting(default, about, verbatim=True)


def _choice(about: str, *choices: str, **rules: Any) -> Any:
    """The first is the default."""
    return setting(choices[0], f"{about}: {', '.join(choices)}", choices=choices, **rules)


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkSettings:
    """The LDR and the prior over heads."""

    backbone: Any = setting(
        None, "the shared network (LDR): tanh, conv (for images), mlp or a module"
    )
    encoder: str | None = verbatim(None, "the name or folder of the encoder for text columns")
    hidden: int | None = setting(
        None, "the LDR's hidden units; by default chosen from the data", least=1
    )
    features: int | None = setting(None, "the LDR's outputs; 0 gives a linear mixed model", least=0)
    direct_inputs: int = setting(48, "the most inputs that heads see besides the features", least=0)
    grids: int | None = setting(
        None,
        "the most grids (effects for cells of binned columns) to add; 0 turns them off",
        least=0,
    )
    covariance: str = _choice(
        "the covariance of the prior over heads", "diagonal", "full", saved=True
    )
    hyperprior: str = _choice(
        "the prior on the heads' mean and covariance (flat gives maximum likelihood)",
        "weak",
        "flat",
        saved=True,
    )
    megabytes: float = setting(
        250.0, "the saved model's size budget, which limits its draws", least=0, saved=True
    )


@dataclass(kw_only=True, eq=False, repr=False)
class PosteriorSettings:
    """The solver of the heads."""

    solver_steps: int | None = setting(
        None,
        "solver iterations on each head per training step; by default 2 to 4",
        least=1,
        saved=True,
    )


@dataclass(kw_only=True, eq=False, repr=False)
class PointSettings:
    """The optimiser of the shared weights."""

    learning_rate: float = setting(
        0.05, "Adam's learning rate, in prior standard deviations", least=0, saved=True
    )
    chains: int | None = setting(
        None,
        "sampler chains, or optimiser restarts, to average; by default 1 to 4",
        least=1,
        saved=True,
    )


@dataclass(kw_only=True, eq=False, repr=False)
class SamplerSettings(PointSettings):
    """Their sampler, which begins with that optimiser."""

    draws: int = setting(24, "posterior draws of the shared weights to keep", least=1, saved=True)


@dataclass(kw_only=True, eq=False, repr=False)
class SoftSettings:
    """Soft sharing."""

    deviation: float | None = setting(
        None,
        "the s.d. of a task's LDR around the shared one; by default it is learned",
        least=0,
        saved=True,
    )


@dataclass(kw_only=True, eq=False, repr=False)
class ModelSettings(SoftSettings, SamplerSettings, PosteriorSettings, NetworkSettings):
    """The model and its inference."""

    posterior: str = _choice(
        "how each task's head is inferred", "variational", "laplace", "map", saved=True
    )
    hyperposterior: str = _choice(
        "whether shared weights are sampled or optimised", "sampled", "point", saved=True
    )
    sharing: str = _choice("how far the tasks share the LDR", "hard", "soft", "none", saved=True)
    solver: str = _choice(
        "whether heads are solved by compiled kernels or by slower PyTorch code", "auto", "torch"
    )
    cuda_graphs: bool = setting(True, "speed up training on a GPU with CUDA graphs, where possible")


@dataclass(kw_only=True)
class ModuleSettings(ModelSettings):
    """The arguments of `LDRModule`."""

    seed: int = setting(None, "the random seed; by default seed_everything's, or 0")

    def __post_init__(self) -> None:
        check(self)
        self.seed = _seed(self.seed)
        check_seed(self.seed)
        self.encoder = self.encoder and os.fspath(self.encoder)  # a checkpoint holds no Path
        if self.deviation is not None and self.sharing != "soft":
            raise LDRError("deviation applies to sharing=soft only.")
        if self.hyperprior == "flat" and self.hyperposterior == "sampled":
            raise LDRError(
                "A flat hyperprior leaves no proper posterior to sample. Use hyperposterior=point."
            )

    def idle(self) -> list[str]:
        """A sentence on each setting that the others leave with nothing to do."""
        found = []
        if self.hidden and (self.features == 0 or not isinstance(self.backbone, str | None)):
            found.append("hidden has no effect with features=0, or on your own backbone.")
        if self.backbone == "tanh" and self.features == 0:
            found.append("backbone has no effect with features=0, which leaves no network.")
        if self.hyperposterior == "point" and self.draws != SamplerSettings.draws:
            found.append("draws has no effect with hyperposterior=point.")
        if self.hyperposterior == "point" and self.megabytes != NetworkSettings.megabytes:
            found.append("megabytes has no effect with hyperposterior=point.")
        if self.sharing == "none" and self.covariance != NetworkSettings.covariance:
            found.append("covariance has no effect with sharing=none.")
        return found


@dataclass(kw_only=True, eq=False, repr=False)
class TrainerSettings:
    """What the command line and the estimators tell the Trainer that they make."""

    max_steps: int | None = setting(
        None, "training steps; by default chosen from the data", least=1
    )
    accelerator: str = setting("auto", "cpu, cuda, or auto for CUDA when present")


@dataclass(kw_only=True)
class BatchSettings:
    """Which tasks are trained on, and how they are batched."""

    batch_rows: int | None = setting(
        None, "rows in a batch; by default chosen from the data", least=1
    )
    task_rows: int | None = setting(
        None, "the most rows of one task in a step; by default 4096, or 4 for classes", least=1
    )
    holdout_tasks: Any = verbatim(
        None, "tasks to keep out of training: a fraction, a number, a list [a,b], or unseen"
    )


@dataclass(kw_only=True)
class ColumnSettings:
    """What a table's columns are, and how they become inputs."""

    task: str = verbatim("task", "the column of task ids")
    label: str = verbatim("label", "the column to predict")
    labels: list[str] | None = verbatim(
        None, "[a,b]: label columns of a wide table, each of which is a task"
    )
    classes: str | None = verbatim(None, "a column of classes, each of which is a task")
    groups: list[str] = verbatim((), "[a,b]: columns of further groupings, nested or crossed")
    slopes: list[str] | None = verbatim(
        None, "[a,b]: in a linear model, the only features whose slopes differ by task"
    )
    missing_task: str = _choice("what to do with rows that have no task id", *MISSING_TASK)
    split: str | None = verbatim(
        None, "the column that says train, val or test; by default `split`, if present"
    )
    holdout_rows: float | None = setting(
        None, "rows to test on: a fraction such as 0.2, or a number of rows per task"
    )
    time: str | None = verbatim(None, "the column of times, by which the latest rows are held out")
    features: list[str] | None = verbatim(None, "[a,b]: use only these columns")
    ignore: list[str] = verbatim((), "[a,b]: leave these columns out")
    categorical: list[str] = verbatim((), "[a,b]: columns whose numbers are category codes")
    text: list[str] | None = verbatim(None, "[a,b]: columns of free text, for model.encoder")
    positive: str | None = verbatim(None, "which of two labels counts as 1")
    levels: list[str] | None = verbatim(None, "[low,mid,high]: the labels' levels, in order")
    trials: str | None = verbatim(
        None, "the column of numbers of trials, if labels count successes"
    )
    exposure: str | None = verbatim(None, "the column that counts are proportional to")
    event: str | None = verbatim(None, "the column that is 1 for an event, 0 for a censored time")
    weight: str | None = verbatim(None, "the column of row weights; 2 counts a row twice")
    decimal: str | None = verbatim(None, "the decimal mark, if the file leaves it ambiguous")
    skip_rows: int | None = setting(None, "how many rows below the header to skip", least=0)
    scale_arrays: bool = setting(True, "standardise arrays; false passes them on as they are")
    image_size: int | None = setting(
        None, "resize images to this longer side; by default, image files shrink to 64", least=1
    )


@dataclass
class DataSettings(BatchSettings, ColumnSettings):
    """The arguments of `TaskDataModule`."""

    table: Any = setting(MISSING, "a data frame, a dict of arrays, or the path of a file or folder")
    _: KW_ONLY
    likelihood: str = _choice("the labels' distribution", *AUTO, *LIKELIHOODS)
    encoder: str | None = declared(NetworkSettings, "encoder")
    init: Any = verbatim(None, "an earlier run whose training this one continues")
    monitor: str = _choice("the split that the validation loop scores", "val", "test")
    seed: int = setting(
        None,
        "the random seed for the batches and what is held out; by default seed_everything's, or 0",
        least=0,
    )

    def __post_init__(self) -> None:
        check(self)
        self.seed = _seed(self.seed)
        groups = () if self.groups is None else self.groups
        self.groups = [*map(str, [groups] if isinstance(groups, str | int) else groups)]
        if isinstance(self.text, str):
            self.text = [self.text]
        self.text = [] if self.text is None else list(self.text)
        if self.encoder and not self.text and self.init is None:
            raise LDRError("model.encoder embeds the columns in data.text, which lists none.")
        self.positive = None if self.positive is None else str(self.positive)
        if isinstance(self.levels, str):
            raise LDRError(f"levels must be a list, from lowest to highest; got {self.levels!r}.")
        self.levels = None if self.levels is None else [str(level) for level in self.levels]


@dataclass(kw_only=True)
class FoldSettings:
    """Cross-validation."""

    folds: int = setting(5, "how many models to train", least=1)
    by: str = _choice("what a fold holds out", "rows", "tasks", "time")
    baselines: bool = setting(
        True, "also fit standard methods to the training rows, for comparison"
    )


@dataclass
class TeacherSettings:
    """Baxter's synthetic environment."""

    tasks: int = setting(500, "how many tasks", least=1)
    rows: int = setting(32, "training rows in each task", least=1)
    test_rows: int = setting(32, "test rows in each task", least=0)
    inputs: int = setting(20, "inputs of the true LDR, which generates the labels", least=1)
    hidden: int = setting(16, "the true LDR's hidden units", least=1)
    features: int = setting(4, "the true LDR's outputs", least=1)
    gain: float = setting(1.5, "the true LDR's weights are N(0, gain^2 / fan-in)", least=0)
    head_scale: float = setting(
        1.0, "the s.d. of the true heads' weights; the log odds are twice their output", least=0
    )
    deviation: float = setting(0.0, "the s.d. of a task's LDR around the shared one", least=0)


@dataclass
class Prices:
    """What more data would cost, in any one unit."""

    task: float | None = setting(
        None, "the price of one more task with its rows; by default that of the rows"
    )
    row: float = setting(1.0, "the price of one more labelled row")
    budget: float | None = setting(
        None, "how much to spend; by default the price of doubling the rows"
    )

    def __post_init__(self) -> None:
        for name, price in vars(self).items():
            if price is not None and not 0 < price < float("inf"):
                raise LDRError(f"cost.{name} must be above zero; got {price!r}.")


def _seed(given: int | None) -> int:
    """Lightning's `seed_everything` leaves its seed in this variable, for every process to read."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0)) if given is None else given


def check(settings: Any, prefix: str = "") -> None:
    """Raise an error that names the first setting that breaks its rules."""
    for entry in fields(settings):
        _check(prefix + entry.name, getattr(settings, entry.name), entry.metadata)


def check_values(**values: Any) -> None:
    """`check` for some of the `ModelSettings`."""
    for name, value in values.items():
        _check(name, value, ModelSettings.__dataclass_fields__[name].metadata)


def _check(name: str, value: Any, rules: Any) -> None:
    if "choices" in rules:
        check_choice(name, value, rules["choices"])
    if "least" in rules:
        check_at_least(name, value, rules["least"])


def values(settings: Any, of: type) -> dict[str, Any]:
    """By name, the values that `settings` has for the fields `of` a class. Nothing is copied."""
    names = (entry.name for entry in fields(of))
    return {name: getattr(settings, name) for name in names if hasattr(settings, name)}


def documented(settings: Any) -> str:
    """The Args section of a docstring."""
    entries = sorted(fields(settings), key=lambda entry: bool(entry.kw_only))
    lines = (f"\n    {entry.name}: {entry.metadata['about']}." for entry in entries)
    return "\n\nArgs:" + "".join(lines)


def takes(
    settings: Callable[P, Any],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Gives an `__init__` the signature and the documentation of a class of settings."""

    def decorate(init: Any) -> Any:
        init.__signature__ = inspect.signature(settings.__init__)
        settings.__init__.__qualname__ = init.__qualname__  # which a bad call's TypeError names
        init.__doc__ = inspect.cleandoc(init.__doc__) + documented(settings)
        return init

    return decorate

"""The schema of every command: each key's type, default and line of help."""

from dataclasses import dataclass, field
from typing import Any

from ldr.settings import (
    BatchSettings,
    ColumnSettings,
    DataSettings,
    FoldSettings,
    ModuleSettings,
    NetworkSettings,
    PointSettings,
    PosteriorSettings,
    Prices,
    SamplerSettings,
    SoftSettings,
    TeacherSettings,
    TrainerSettings,
    declared,
    setting,
    verbatim,
)

REQUIRED: Any = "???"


@dataclass
class Option:
    """One choice within a config group."""

    name: str = REQUIRED


@dataclass
class Data(BatchSettings, Option):
    """The keys that every kind of data has."""


@dataclass
class TeacherData(TeacherSettings, Data):
    """Baxter's synthetic environment."""


@dataclass
class TableData(ColumnSettings, Data):
    """The user's own data."""

    path: str = verbatim(REQUIRED, "CSV, Excel, Parquet, .npz, .npy, or a folder")


@dataclass
class Model(NetworkSettings, Option):
    """The group `model`. Its `backbone` may be a `_target_` with arguments."""


@dataclass
class Posterior(PosteriorSettings, Option):
    """The group `posterior`."""


@dataclass
class Point(PointSettings, Option):
    """`hyperposterior=point`."""


@dataclass
class Sampled(SamplerSettings, Point):
    """`hyperposterior=sampled`."""


@dataclass
class Soft(SoftSettings, Option):
    """`sharing=soft`."""


@dataclass
class Trainer(TrainerSettings):
    """Where training runs, and for how long."""

    max_epochs: int | None = setting(None, "epochs, in place of max_steps", least=1)
    max_time: str | None = verbatim(None, "end training after [[[DD:]HH:]MM:]SS, and save")
    devices: int | None = setting(
        None, "GPUs or processes per machine; by default the launcher's, or 1"
    )
    cuda_graphs: bool = declared(ModuleSettings, "cuda_graphs")
    precision: str = setting("32-true", "32-true, 64-true or bf16-mixed")
    threads: int | None = setting(
        None, "CPU threads; by default all, unless the steps are small", least=1
    )
    checkpoint_seconds: float = setting(60.0, "seconds between checkpoints")


@dataclass
class Train:
    """Learn the shared representation, the prior over heads, and every task's head.

    ldr train                                      a demo on synthetic tasks
    ldr train data=table data.path=FILE out=RUN
    ldr train data=table data.path=FILE data.task=hospital data.label=died
    ldr train data.path=FILE data.holdout_rows=0.2 data.time=date      test on the latest rows
    ldr train data.path=FILE likelihood=negative_binomial data.exposure=days
    ldr train data.path=FILE data.groups=[school,item]         nested or crossed groups
    ldr train experiment=digits                    a demo on handwritten digits
    ldr train data.path=FOLDER_OF_IMAGES data.holdout_tasks=0.2
    ldr train data.path=FILE init=RUN              continue training an earlier run
    ldr train data.path=FILE model.backbone._target_=CLASS     your own network
    ldr train --multirun seed=0,1,2 model=tables,baxter
    ldr train --multirun seed=0,1,2 hydra/launcher=joblib      with Hydra's plugins
    """

    out: str | None = verbatim(None, "the run folder; by default a new one under runs/")
    overwrite: bool = setting(False, "replace a run that is already in `out`")
    resume: bool = setting(False, "continue from the checkpoint in `out`, if it has one")
    init: str | None = declared(DataSettings, "init")
    seed: int = setting(0, "the random seed")
    likelihood: str = declared(DataSettings, "likelihood")
    solver: str = declared(ModuleSettings, "solver")
    data: Data = REQUIRED
    model: Model = REQUIRED
    posterior: Posterior = REQUIRED
    hyperposterior: Point = REQUIRED
    sharing: Option = REQUIRED
    trainer: Trainer = field(default_factory=Trainer)
    logger: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)


@dataclass
class Validate(FoldSettings):
    """Cross-validate: train on all folds but one, in turn, and report on the rows left out.

    ldr validate data.path=FILE out=DIR                        new rows of the same tasks
    ldr validate data.path=FILE by=tasks out=DIR               tasks with no rows yet
    ldr validate data.path=FILE by=time data.time=date out=DIR     later rows
    """

    out: str | None = verbatim(None, "a folder for the report; by default under runs/")
    overwrite: bool = setting(False, "replace an output that this command did not write")
    seed: int = declared(Train, "seed")
    likelihood: str = declared(Train, "likelihood")
    solver: str = declared(Train, "solver")
    data: Data = REQUIRED
    model: Model = REQUIRED
    posterior: Posterior = REQUIRED
    hyperposterior: Point = REQUIRED
    sharing: Option = REQUIRED
    trainer: TrainerSettings = field(default_factory=TrainerSettings)


@dataclass
class NewRows:
    """Rows to predict."""

    path: str = declared(TableData, "path")
    task: str | None = verbatim(None, "the column of task ids; by default the run's")
    missing_task: str | None = setting(None, "refuse or skip rows with no id; by default the run's")
    decimal: str | None = declared(TableData, "decimal")
    skip_rows: int | None = declared(TableData, "skip_rows")
    trials: str | None = verbatim(None, "the column of trials; by default the run's")
    exposure: str | None = verbatim(None, "the column of exposures; by default the run's")


@dataclass
class LabelledRows(NewRows):
    """Rows to score or to learn from."""

    label: str | None = verbatim(None, "the column of labels; by default the run's")
    labels: list[str] | None = verbatim(None, "[a,b]: a wide table's label columns")
    classes: str | None = verbatim(None, "the column of classes; by default the run's")
    split: str | None = verbatim(None, "the split column; empty to use every row")
    event: str | None = verbatim(None, "the column of events; by default the run's")
    weight: str | None = verbatim(
        None, "the column of weights; by default the run's; empty for none"
    )


@dataclass
class ScoredRows(LabelledRows):
    """Rows to score."""

    time: str | None = verbatim(None, "the column of times, for a baseline; by default the run's")


@dataclass
class UsesRun:
    """The keys of every command that reads a run."""

    run: str = verbatim(REQUIRED, "the folder that `ldr train` or `ldr adapt` wrote")
    backbone: Any = setting(None, "backbone._target_=CLASS, if the run's LDR was your own module")
    solver: str = declared(ModuleSettings, "solver")
    overwrite: bool = setting(False, "replace an output that this command did not write")


@dataclass
class Predict(UsesRun):
    """Write a prediction, its uncertainty and an interval for each row of a table.

    ldr predict run=RUN data.path=FILE out=predictions.csv
    ldr predict run=RUN data.path=FILE level=0.95 device=cuda
    """

    out: str | None = verbatim(None, "a .csv or .parquet file; by default under runs/")
    tasks: list[str] | None = verbatim(
        None, "[a,b]: predict only these classes, or label columns of a wide table"
    )
    level: float = setting(0.9, "the probability of the interval from lower to upper")
    device: str = setting("cpu", "where the model runs: cpu, cuda or cuda:N")
    data: NewRows = field(default_factory=NewRows)


@dataclass
class Evaluate(UsesRun):
    """Score a run on a table's test rows, beside tuned baselines, and write a report.

    ldr evaluate run=RUN data.path=FILE out=DIR
    """

    out: str | None = verbatim(None, "a folder for the report; by default under runs/")
    baselines: bool = declared(FoldSettings, "baselines")
    seed: int = setting(0, "the random seed for the baselines' folds")
    device: str = declared(Predict, "device")
    data: ScoredRows = field(default_factory=ScoredRows)


@dataclass
class TrainingRows(LabelledRows):
    """The rows that a run learned from."""

    path: str = verbatim("", "the table that the run learned from, if it has moved")


@dataclass
class Explain(UsesRun):
    """Say which features matter and which way, and which tasks really differ.

    ldr explain run=RUN out=DIR
    ldr explain run=RUN row=12 out=DIR             also break down the prediction for one row
    """

    out: str | None = verbatim(None, "a folder for the report; by default under runs/")
    row: int | None = setting(
        None, "the row to break down, counted from 1; by default the first", least=1
    )
    task: str | None = verbatim(None, "the task to predict that row for; by default its own")
    seed: int = setting(0, "the random seed for sampling rows and effects")
    data: TrainingRows = field(default_factory=TrainingRows)


@dataclass
class Plan(UsesRun):
    """Forecast what more tasks, or more rows for each, would do to held-out loss.

    ldr plan run=RUN out=DIR
    ldr plan run=RUN cost.task=200 cost.row=10 cost.budget=50000
    """

    out: str | None = verbatim(None, "a folder for the plan; by default under runs/")
    seed: int = setting(0, "the random seed for the simulated tasks and the subsamples")
    refits: bool = setting(True, "check and correct the forecast by training on subsamples")
    cost: Prices = field(default_factory=Prices)
    data: TrainingRows = field(default_factory=TrainingRows)


@dataclass
class Adapt(UsesRun):
    """Add tasks to a run, or update its tasks, from new rows. Nothing is retrained.

    ldr adapt run=RUN data.path=FILE out=NEW_RUN
    """

    out: str | None = verbatim(None, "the new run folder; by default under runs/")
    mode: str = setting(
        "update",
        "update: add rows, skipping repeats; append: add every row; replace: refit from these "
        "rows alone",
    )
    device: str = declared(Predict, "device")
    data: LabelledRows = field(default_factory=LabelledRows)


@dataclass
class Export:
    """Write one ONNX file that predicts from raw column values, with neither torch nor ldr.

    ldr export run=RUN out=model.onnx
    """

    run: str = declared(UsesRun, "run")
    backbone: Any = declared(UsesRun, "backbone")
    out: str | None = verbatim(None, "the .onnx file; by default under runs/")
    overwrite: bool = declared(UsesRun, "overwrite")
    level: float = declared(Predict, "level")


@dataclass
class Study:
    """The keys that `bounds` and `curves` share."""

    out: str | None = verbatim(None, "a folder for the results; by default under runs/")
    overwrite: bool = setting(False, "replace results that are already in `out`")
    seed: int = setting(0, "the random seed")
    repeats: int | None = setting(None, "how many simulated problems to average over")


@dataclass
class Bounds(Study):
    """Measure the mutual information in n examples, its Opper-Haussler bounds and its dimension.

    ldr bounds family=coin n=[10,100,1000] out=DIR
    """

    family: str = verbatim("coin", "coin, threshold, gaussian, perceptron, logistic or ldr")
    n: list[int] = setting((10, 100, 1000), "numbers of examples; by default [10,100,1000]")
    size: int | None = setting(None, "the dimension of the inputs, or of the Gaussian")
    particles: int = setting(256, "how many particles approximate each posterior")


@dataclass
class Curves(Study):
    """Measure how risk falls with tasks and examples, beside what Baxter's theorems predict.

    ldr curves experiment=ldr_network out=DIR
    ldr curves experiment=gaussian_mean n=[1,4] m=[100,1000,10000]
    """

    experiment: str = verbatim("ldr_network", "task_prior, gaussian_mean or ldr_network")
    n: list[int] | None = setting(None, "[1,4,16]: numbers of tasks")
    m: list[int] | None = setting(None, "[10,100]: numbers of examples in each task")
    fit_from: int | None = setting(
        None, "the size from which slopes are fitted; by default the largest / 100"
    )
    size: int | None = setting(
        None, "b, the number of shared parameters in task_prior and gaussian_mean"
    )
    network: list[int] | None = setting(
        None, "[4,3,2]: ldr_network's inputs, hidden units, features"
    )
    risk: float | None = setting(
        None, "a target risk, for which ldr_network finds the examples needed"
    )
    preset: str | None = setting(None, "`long` runs ldr_network to larger m, with more restarts")


COMMANDS: dict[str, type] = {
    "train": Train,
    "validate": Validate,
    "predict": Predict,
    "evaluate": Evaluate,
    "explain": Explain,
    "plan": Plan,
    "adapt": Adapt,
    "export": Export,
    "bounds": Bounds,
    "curves": Curves,
}
FITTING = ("train", "validate")
"""The commands that have the `GROUPS`."""
REFUSED = {"validate": ("data.holdout_rows", "data.holdout_tasks")}
"""The keys that a command gets from the `GROUPS` but always refuses, so its help omits them."""

# The schema behind each file of configs/<group>/, and what it is for. The default comes first.
GROUPS: dict[str, dict[str, tuple[type, str]]] = {
    "data": {
        "teacher": (TeacherData, "Baxter's synthetic environment"),
        "table": (TableData, "your own table, arrays or images; data.path implies it"),
        "digits": (Data, "scikit-learn's handwritten digits; see experiment=digits"),
    },
    "model": {
        "tables": (Model, "heads see the LDR's features and the inputs"),
        "baxter": (Model, "the paper's network: heads see the features alone"),
        "linear": (Model, "no LDR: a linear mixed model"),
        "conv": (Model, "a small convolutional LDR, which is the default for images"),
        "mlp": (Model, "a wide ReLU LDR, for many sparse inputs"),
    },
    "posterior": {
        "variational": (Posterior, "a variational Gaussian approximation for each head"),
        "laplace": (Posterior, "a Gaussian at each head's mode"),
        "map": (Posterior, "predict from each head's mode"),
    },
    "hyperposterior": {
        "sampled": (Sampled, "average over draws of the shared weights"),
        "point": (Point, "optimise the shared weights, for a point estimate"),
    },
    "sharing": {
        "hard": (Option, "one LDR for all tasks"),
        "soft": (Soft, "each task's LDR lies near the shared one"),
        "none": (Option, "every task learns alone"),
    },
}

# The groups whose choices have no schema and may be combined, as in logger=[tensorboard,csv].
OBSERVERS: dict[str, dict[str, str]] = {
    "logger": {
        "tensorboard": "training curves, figures and settings",
        "csv": "training curves and final scores as text",
        "none": "log nothing",
    },
    "callbacks": {
        "none": "train to the last step",
        "early_stopping": "end when val/log_loss stops falling",
        "best": "keep the checkpoint with the lowest val/log_loss",
    },
}

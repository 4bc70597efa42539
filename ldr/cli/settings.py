"""The schema of every command: each key's type, default and line of help."""

from dataclasses import dataclass, field
from typing import Any

REQUIRED: Any = "???"

_SOLVER = "auto for the compiled kernels, or torch for the slower reference"


def key(default: Any, about: str, *, verbatim: bool = False) -> Any:
    """A `verbatim` key holds paths or column names, and bypasses Hydra's override grammar."""
    metadata = {"about": about, "verbatim": verbatim}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class Option:
    """One choice within a config group."""

    name: str = REQUIRED


@dataclass
class Data(Option):
    batch_rows: int | None = key(None, "rows in a batch; by default from the data's size")
    task_rows: int | None = key(None, "the most rows of one task in a step: 4096, or 4 of a class")
    holdout_tasks: Any = key(None, "keep out of training: 0.2, 10, [a,b] or unseen", verbatim=True)


@dataclass
class TeacherData(Data):
    tasks: int = key(500, "how many tasks")
    rows: int = key(32, "training rows in each task")
    test_rows: int = key(32, "test rows in each task")
    inputs: int = key(20, "the true LDR's inputs")
    hidden: int = key(16, "its hidden units")
    features: int = key(4, "its outputs")
    gain: float = key(1.5, "its weights are N(0, gain^2 / fan-in)")
    head_scale: float = key(1.0, "the s.d. of the true heads' weights, in Baxter's units")
    deviation: float = key(0.0, "the s.d. of each task's LDR weights around the shared ones")


@dataclass
class TableData(Data):
    path: str = key(REQUIRED, "CSV, Excel, Parquet, .npz, .npy, or a folder", verbatim=True)
    task: str = key("task", "the column of task ids", verbatim=True)
    label: str = key("label", "the column to predict", verbatim=True)
    labels: list[str] | None = key(None, "[a,b]: a label column for each task", verbatim=True)
    classes: str | None = key(None, "a column of classes, each of which is a task", verbatim=True)
    split: str | None = key(None, "the column of train/val/test; `split` if present", verbatim=True)
    features: list[str] | None = key(None, "[a,b]: use only these columns", verbatim=True)
    ignore: list[str] = key([], "[a,b]: leave these columns out", verbatim=True)
    categorical: list[str] = key([], "[a,b]: numbers here are category codes", verbatim=True)
    positive: str | None = key(None, "which of two labels counts as 1", verbatim=True)
    decimal: str | None = key(None, "the decimal mark, where that is in doubt", verbatim=True)
    scale_arrays: bool = key(True, "standardise arrays; false passes them on as they are")
    image_size: int | None = key(None, "scale images to this longer side; files to at most 64")


@dataclass
class Model(Option):
    backbone: Any = key(None, "tanh, conv, mlp; or model.backbone._target_=CLASS for your own")
    hidden: int | None = key(None, "the LDR's hidden units; by default from the data's size")
    features: int | None = key(None, "the LDR's outputs; by default from the data's size")
    direct_inputs: int = key(48, "the most inputs that the heads also see")
    covariance: str = key("diagonal", "of the prior over heads: diagonal or full")
    hyperprior: str = key("weak", "weak, or flat for maximum likelihood")
    megabytes: float = key(250.0, "the saved model's budget, which limits the draws kept")


@dataclass
class Posterior(Option):
    solver_steps: int = key(3, "solver steps on the heads in each training step")


@dataclass
class Point(Option):
    learning_rate: float = key(0.05, "Adam's step, in prior standard deviations")
    chains: int | None = key(None, "chains or restarts to average; by default from the size")


@dataclass
class Sampled(Point):
    draws: int = key(24, "draws of the shared weights to keep")


@dataclass
class Soft(Option):
    deviation: float | None = key(None, "sigma_Pi; by default it is learned")


@dataclass
class Trainer:
    max_steps: int | None = key(None, "training steps; by default from the data's size")
    accelerator: str = key("auto", "cpu, cuda, or auto for CUDA when present")
    devices: int | None = key(None, "GPUs or processes a machine; by default the launcher's, or 1")
    cuda_graphs: bool = key(True, "replay the step as CUDA graphs, where that works")
    precision: str = key("32-true", "32-true, 64-true or bf16-mixed")
    threads: int | None = key(None, "CPU threads; by default all, where that pays")
    checkpoint_seconds: float = key(60.0, "the time between checkpoints")


@dataclass
class Train:
    """Learn the shared representation, the prior over heads, and every task's head.

    ldr train                                      a demo on synthetic tasks
    ldr train data=table data.path=FILE out=RUN
    ldr train data=table data.path=FILE data.task=hospital data.label=died
    ldr train experiment=digits                    a demo on handwritten digits
    ldr train data.path=FOLDER_OF_IMAGES data.holdout_tasks=0.2
    ldr train data.path=FILE init=RUN              go on from an earlier run
    ldr train --multirun seed=0,1,2 model=tables,baxter
    """

    out: str | None = key(None, "the run folder; by default a new one under runs/", verbatim=True)
    overwrite: bool = key(False, "replace a run that is already in `out`")
    resume: bool = key(False, "go on from the checkpoint in `out`, if it has one")
    init: str | None = key(None, "an earlier run to go on learning from", verbatim=True)
    seed: int = key(0, "fixes every random number")
    likelihood: str = key("auto", "bernoulli, gaussian, or auto to choose by the labels")
    solver: str = key("auto", _SOLVER)
    data: Data = REQUIRED
    model: Model = REQUIRED
    posterior: Posterior = REQUIRED
    hyperposterior: Point = REQUIRED
    sharing: Option = REQUIRED
    trainer: Trainer = field(default_factory=Trainer)


@dataclass
class NewRows:
    path: str = key(REQUIRED, "CSV, Excel, Parquet, .npz, .npy, or a folder", verbatim=True)
    task: str | None = key(None, "the column of task ids; by default the run's", verbatim=True)
    decimal: str | None = key(None, "the decimal mark, where that is in doubt", verbatim=True)


@dataclass
class LabelledRows(NewRows):
    label: str | None = key(None, "the column of labels; by default the run's", verbatim=True)
    labels: list[str] | None = key(None, "[a,b]: a wide table's label columns", verbatim=True)
    classes: str | None = key(None, "the column of classes; by default the run's", verbatim=True)
    split: str | None = key(None, "the split column; empty to use every row", verbatim=True)


@dataclass
class UsesRun:
    run: str = key(REQUIRED, "the folder that `ldr train` or `ldr adapt` wrote", verbatim=True)
    backbone: Any = key(None, "backbone._target_=CLASS, if the run's LDR was your own module")
    solver: str = key("auto", _SOLVER)
    overwrite: bool = key(False, "replace an output that this command did not write")


@dataclass
class Predict(UsesRun):
    """Write a prediction, its uncertainty and a 90% interval for each row of a table.

    ldr predict run=RUN data.path=FILE out=predictions.csv
    """

    out: str | None = key(None, "a .csv or .parquet file; by default under runs/", verbatim=True)
    tasks: list[str] | None = key(None, "[a,b]: the classes or wide tasks to use", verbatim=True)
    data: NewRows = field(default_factory=NewRows)


@dataclass
class Evaluate(UsesRun):
    """Score a run on a table's test rows, beside tuned baselines, and write a report.

    ldr evaluate run=RUN data.path=FILE out=DIR
    """

    out: str | None = key(None, "a folder for the report; by default under runs/", verbatim=True)
    baselines: bool = key(True, "tune simple models on the training rows, and compare")
    seed: int = key(0, "fixes the baselines' folds")
    data: LabelledRows = field(default_factory=LabelledRows)


@dataclass
class TrainingRows(LabelledRows):
    path: str = key("", "the table that the run learned from, if it has moved", verbatim=True)


@dataclass
class Cost:
    task: float | None = key(None, "of one more task with its rows; by default that of the rows")
    row: float = key(1.0, "of one more labelled row")
    budget: float | None = key(None, "by default what doubling the rows would cost")


@dataclass
class Plan(UsesRun):
    """Forecast what more tasks, or more rows for each, would do to held-out loss.

    ldr plan run=RUN out=DIR
    ldr plan run=RUN cost.task=200 cost.row=10 cost.budget=50000
    """

    out: str | None = key(None, "a folder for the plan; by default under runs/", verbatim=True)
    seed: int = key(0, "fixes the simulated tasks")
    cost: Cost = field(default_factory=Cost)
    data: TrainingRows = field(default_factory=TrainingRows)


@dataclass
class Adapt(UsesRun):
    """Add tasks to a run, or update its tasks, from new rows. Nothing is retrained.

    ldr adapt run=RUN data.path=FILE out=NEW_RUN
    """

    out: str | None = key(None, "the new run folder; by default under runs/", verbatim=True)
    mode: str = key("update", "update adds the rows to a task; replace forgets its earlier ones")
    data: LabelledRows = field(default_factory=LabelledRows)


@dataclass
class Study:
    out: str | None = key(None, "a folder for the results; by default under runs/", verbatim=True)
    overwrite: bool = key(False, "replace results that are already in `out`")
    seed: int = key(0, "fixes every random number")
    repeats: int | None = key(None, "true rules or environments to average over")


@dataclass
class Bounds(Study):
    """Measure the information in n examples, Opper and Haussler's bounds on it, and the dimension.

    ldr bounds family=coin n=[10,100,1000] out=DIR
    """

    family: str = key(
        "coin", "coin, threshold, gaussian, perceptron, logistic or ldr", verbatim=True
    )
    n: list[int] = key([10, 100, 1000], "numbers of examples; by default [10,100,1000]")
    size: int | None = key(None, "the dimension of the inputs, or of the Gaussian")
    particles: int = key(256, "candidate rules that follow each posterior")


@dataclass
class Curves(Study):
    """Measure how risk falls with tasks and examples, beside what Baxter's theorems predict.

    ldr curves experiment=ldr_network out=DIR
    ldr curves experiment=gaussian_mean n=[1,4] m=[100,1000,10000]
    """

    experiment: str = key("ldr_network", "task_prior, gaussian_mean or ldr_network", verbatim=True)
    n: list[int] | None = key(None, "[1,4,16]: numbers of tasks")
    m: list[int] | None = key(None, "[10,100]: numbers of examples in each task")
    fit_from: int | None = key(None, "where slopes begin; by default a hundredth of the end")
    size: int | None = key(None, "b, for task_prior and gaussian_mean")
    network: list[int] | None = key(None, "[4,3,2]: ldr_network's inputs, hidden units, features")
    risk: float | None = key(None, "the risk for which ldr_network finds the rows needed")
    preset: str | None = key(None, "long: ldr_network to larger m, with more restarts")


COMMANDS: dict[str, type] = {
    "train": Train,
    "predict": Predict,
    "evaluate": Evaluate,
    "plan": Plan,
    "adapt": Adapt,
    "bounds": Bounds,
    "curves": Curves,
}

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
        "conv": (Model, "a small convolutional LDR, which images get anyway"),
        "mlp": (Model, "a wide ReLU LDR, for many sparse inputs"),
    },
    "posterior": {
        "variational": (Posterior, "the Gaussian with the best ELBO"),
        "laplace": (Posterior, "a Gaussian at each head's mode"),
        "map": (Posterior, "predict from each head's mode"),
    },
    "hyperposterior": {
        "sampled": (Sampled, "average over draws of the shared weights"),
        "point": (Point, "optimise them"),
    },
    "sharing": {
        "hard": (Option, "one LDR for all tasks"),
        "soft": (Soft, "each task's LDR lies near the shared one"),
        "none": (Option, "every task learns alone"),
    },
}

"""A fit that writes nothing and logs nothing: for estimators, folds and subsamples."""

from ldr import devices
from ldr.fitted.model import FittedModel
from ldr.progress import Progress
from ldr.settings import TrainerSettings
from ldr.training import defaults, runner
from ldr.training.datamodule import TaskDataModule
from ldr.training.module import LDRModule


def fit(
    module: LDRModule,
    data: TaskDataModule,
    settings: TrainerSettings,
    progress: Progress | None = None,
) -> FittedModel:
    """In this process, with the batches, steps and threads that `ldr train` would choose."""
    device = devices.resolve("accelerator", settings.accelerator)
    network = module.architecture_for(data)
    data.size_batches(device, network)
    runner.fit(
        module,
        data,
        defaults.threads(data.batch_rows, network),
        accelerator=device,
        max_steps=int(settings.max_steps or defaults.steps(data.stream, network, 1, device)),
        logger=False,
        callbacks=[runner.Reporting(progress)] if progress else [],
    )
    return module.fitted

"""Run the CUDA tests and time a training step. Needs neither Hydra nor any data."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that a bare copy of the repository is enough

from ldr.data.batching import BatchStream  # noqa: E402
from ldr.data.tasks import Tasks  # noqa: E402
from ldr.inference.dynamics import Schedule, initial_state  # noqa: E402
from ldr.inference.heads import HeadInference  # noqa: E402
from ldr.inference.step import Learner, step  # noqa: E402
from ldr.model.architecture import Architecture  # noqa: E402
from ldr.model.prior import Prior  # noqa: E402

TASKS, ROWS = 256, 32
NETWORK = Architecture(inputs=64, hidden=128, features=16)
WARM_UP, TIMED = 10, 30


def seconds_per_step(device: torch.device, posterior: str) -> float:
    """A sampler's step, with the assembly of its batch."""
    inputs, labels = torch.randn(TASKS * ROWS, NETWORK.inputs), torch.rand(TASKS * ROWS).round()
    owners = torch.arange(TASKS).repeat_interleave(ROWS).numpy()
    stream = BatchStream(
        Tasks.group(inputs, labels, owners, TASKS).to(device), len(labels), ROWS, 0
    )
    prior = Prior(NETWORK, tuple(range(NETWORK.inputs)), TASKS).to(device)
    schedule = Schedule(WARM_UP + TIMED, sampled=True, learning_rate=0.05)
    learner = Learner(prior, HeadInference(NETWORK, posterior), schedule)
    state = initial_state(prior.initial_position(1, torch.Generator()).to(device))
    times = []
    for count in (WARM_UP, TIMED):
        for _ in range(count):
            state, _ = step(learner, state, stream.batch(state.step))
        state.position.sum().item()  # wait for the device
        times.append(time.perf_counter())
    return (times[1] - times[0]) / TIMED


def main() -> int:
    status, device, name = 0, torch.device("cpu"), f"the CPU ({os.cpu_count()} cores)"
    if torch.cuda.is_available():
        device, name = torch.device("cuda"), torch.cuda.get_device_name()
        status = subprocess.call([sys.executable, "-m", "pytest", "tests/test_cuda.py"], cwd=ROOT)
    else:
        print(f"No GPU: torch {torch.__version__} sees no CUDA device. The CUDA tests did not run.")
    shape = f"{NETWORK.inputs}-{NETWORK.hidden}-{NETWORK.features}"
    print(f"A step on {name}, with a {shape} LDR and {TASKS} tasks of {ROWS} rows:")
    for posterior in ("laplace", "variational"):
        seconds = seconds_per_step(device, posterior)
        print(
            f"  {posterior:<12}{1e3 * seconds:7.2f} ms, {TASKS * ROWS / seconds:,.0f} rows a second"
        )
    return status


if __name__ == "__main__":
    sys.exit(main())

import gc
import logging
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from jaxtyping import config, install_import_hook

ROOT = Path(__file__).resolve().parent.parent

# Hold the shapes in signatures to their word. A bare GPU machine may lack the checker.
if find_spec("beartype"):
    # Not the kernels, which are compiled; nor the likelihoods' formulas, which run on vectors too.
    package = ROOT / "ldr"
    files = [*package.glob("inference/[a-z]*.py"), *package.glob("nn/**/[a-z]*.py")]
    files += [package / name for name in ("likelihoods/mixture.py", "training/step.py")]
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    install_import_hook(modules, "beartype.beartype")

config.update("jaxtyping_disable", True)
SHAPES_CHECKED = {
    f"test_{name}.py"
    for name in ("network", "prior", "encoders", "solvers", "step", "predictive", "head")
}

# Whichever test first needs a kernel would otherwise find the note about compiling in its log.
logging.getLogger("ldr.inference.kernels.cpu.jit").addFilter(lambda record: False)

# Test files run side by side, and their tensors are small.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
gc.set_threshold(50_000)  # each full collection walks all that torch and Lightning have imported


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left with one at the end."""
    names = "portability packaging hard_cases docs faults commands report_and_plan ranks module"
    names += " triton cpu_solver teacher nuts end_to_end contract"
    slow = {f"test_{name}.py" for name in names.split()}
    items.sort(key=lambda item: item.path.name not in slow)


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    # The checks double a small step's time, so they are off where whole models are trained.
    checked = request.path.name in SHAPES_CHECKED
    config.update("jaxtyping_disable", not checked)
    yield
    config.update("jaxtyping_disable", True)


@pytest.fixture(params=range(3), ids="seed {}".format)
def rng(request):
    """A statistical test runs on several seeds, each with a generator of its own."""
    torch.manual_seed(request.param)
    return np.random.default_rng(request.param)

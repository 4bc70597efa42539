import os
from importlib.util import find_spec

import pytest
import torch
from jaxtyping import install_import_hook

# Hold the shapes in signatures to their word. A bare GPU machine may lack the checker.
if find_spec("beartype"):
    install_import_hook(["ldr.model", "ldr.inference"], "beartype.beartype")

# Test files run side by side, and their tensors are small.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)

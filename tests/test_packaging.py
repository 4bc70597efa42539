"""The product as users get it: installed, and run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, table

DOCKERFILE = [line.split(maxsplit=1) for line in (ROOT / "Dockerfile").read_text().splitlines()]


def instructions(name):
    return [words[1] for words in DOCKERFILE if words and words[0] == name]


def call(*words, **options):
    result = subprocess.run(words, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The package, built once from exactly the files that the Dockerfile copies, and installed."""
    source, dist, site = map(tmp_path_factory.mktemp, ("source", "dist", "site"))
    for *names, target in map(str.split, instructions("COPY")):
        for name in names:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, source / target
            )
    call(sys.executable, "-m", "build", "--no-isolation", f"--outdir={dist}", source)
    offline = "--no-deps", "--no-index", f"--target={site}"
    call(sys.executable, "-m", "pip", "install", *offline, *dist.glob("*.whl"))
    return site


@pytest.fixture
def run(site):
    """Runs an installed command, whose dependencies come from this environment."""

    def installed(command, *words, **variables):
        variables["PYTHONPATH"] = str(site)
        return call(site / "bin" / command, *words, env=os.environ | variables)

    return installed


def test_every_module_and_config_is_installed_and_used(site, run):
    files = [file.relative_to(ROOT) for file in ROOT.glob("ldr/**/*.py")]
    files += ["ldr" / file.relative_to(ROOT) for file in ROOT.glob("configs/**/*.yaml")]
    assert [file for file in files if not (site / file).exists()] == []
    recipe = site / "ldr/configs/experiment/mixed_model.yaml"
    recipe.write_text(recipe.read_text().replace("solver_steps: 4", "solver_steps: 17"))
    assert "solver_steps: 17" in run("ldr", "train", "experiment=mixed_model", "--cfg")


@pytest.mark.slow
def test_a_read_only_installation_compiles_its_kernels_once(site, run):
    table(30, 100).to_csv("rows.csv", index=False)
    train = [
        "ldr",
        "train",
        "data.path=rows.csv",
        "trainer.max_steps=50",
        "trainer.accelerator=cpu",
    ]
    predict = ["ldr", "predict", "run=run", "data.path=rows.csv", "out=p.csv"]

    # Nothing can be written beside the package, even by root, and there is no C compiler.
    beside = site / "ldr/inference/kernels/cpu/__pycache__"
    shutil.rmtree(beside, ignore_errors=True)
    beside.touch()
    user = {"XDG_CACHE_HOME": f"{Path.cwd()}/cache", "HOME": str(Path.cwd()), "PATH": ""}
    user["NUMBA_CACHE_DIR"] = ""
    first = run(*train, "out=run", **user)
    assert first.count("Note: Compiling kernels") == 1 and "cannot be saved" not in first
    assert json.loads(Path("run/metrics.json").read_text())["rows"] == 750
    second = run(*train, "out=again", **user)
    assert "Compiling" not in second
    for printed in (first, second, run(*predict, **user)):
        assert "Solver    compiled CPU kernels" in printed


def test_the_steps_of_the_dockerfile(run):
    assert "pip install --no-cache-dir ." in instructions("RUN")
    entry, default = (json.loads(*instructions(name)) for name in ("ENTRYPOINT", "CMD"))
    assert "ldr train" in run(*entry, *default)
    assert instructions("USER") == ["ldr"]
    assert any("apt-get install" in line and " gcc " in line for line in instructions("RUN"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run the CUDA tests again")
def test_gpu_check_says_plainly_that_there_is_no_gpu():
    words = [sys.executable, ROOT / "scripts/gpu_check.py"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.stdout.startswith("No GPU") and "nothing was checked" in result.stdout
    assert result.returncode == 1

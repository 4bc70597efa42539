"""The product as users get it: installed, and run from outside the checkout."""

import json
import os
import shlex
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


@pytest.fixture
def source(tmp_path):
    """Exactly the files that the Dockerfile copies."""
    for copy in instructions("COPY"):
        *names, target = copy.split()
        (tmp_path / "src").mkdir(exist_ok=True)
        for name in names:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, tmp_path / "src" / target
            )
    return tmp_path / "src"


def install(*arguments, cwd=None):
    """Into ./site, with the dependencies taken from this environment."""
    offline = ["--no-deps", "--no-build-isolation", "--no-index", f"--target={Path.cwd()}/site"]
    call(sys.executable, "-m", "pip", "install", *offline, *arguments, cwd=cwd)
    environment = os.environ | {"PYTHONPATH": f"{Path.cwd()}/site"}
    where = call(
        sys.executable, "-c", "import ldr.configs as c; print(c.__file__)", env=environment
    )
    assert Path(where.splitlines()[0]).is_relative_to(Path.cwd() / "site")

    def run(*words, **variables):
        return call(f"site/bin/{words[0]}", *words[1:], env=environment | variables)

    return run


def test_from_a_read_only_wheel_that_compiles_its_kernels_once(source):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", source)
    run = install(*Path("dist").glob("*.whl"))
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
    beside = Path("site/ldr/inference/kernels/cpu/__pycache__")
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


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        call(*git, *words, cwd=source)
    run = install(f"git+{source.as_uri()}")
    assert "covariance: full" in run("ldr", "train", "experiment=mixed_model", "--cfg")


def test_the_steps_of_the_dockerfile(source):
    (step,) = [shlex.split(line) for line in instructions("RUN") if line.endswith(" .")]
    run = install(*step[2:], cwd=source)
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

"""Set up .venv with only Python to start from, then run the demo, the tests or the linters.

python scripts/bootstrap.py demo [KEY=VALUE ...]
python scripts/bootstrap.py test [PYTEST ARGUMENTS]
python scripts/bootstrap.py lint
python scripts/bootstrap.py install
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# The release that the tests pass on. LDR_TORCH asks for another, such as "torch>=2.11".
TORCH = os.environ.get("LDR_TORCH", "torch==2.13.0")
# LDR_UV=1 installs several times faster, but uv reads none of pip's settings, such as a mirror.
WITH_UV = os.environ.get("LDR_UV") == "1"

COMMANDS = {
    "install": [],
    "demo": [["ldr", "train"]],
    "test": [
        [
            "pytest",
            "--numprocesses=auto",
            "--maxprocesses=4",
            "--dist=loadfile",
            "--no-loadscope-reorder",
        ]
    ],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]],
}


def run(*arguments: str) -> None:
    # Nothing is compiled on installing, so what is compiled on import has to be kept.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    if status := subprocess.call([PYTHON, "-m", *arguments], cwd=ROOT, env=variables):
        sys.exit(status)


def install(job: str) -> None:
    """Install what a job needs, unless that was done for this pyproject.toml."""
    extras = "" if job == "demo" else "[test,lint]"
    stamp = ENVIRONMENT / f"installed-{'tools' if extras else 'demo'}"
    wanted = TORCH.encode() + (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", flush=True)
    if not any(ENVIRONMENT.glob("installed-*")):
        venv.create(ENVIRONMENT, with_pip=True)
    # Compiling every installed file takes longer than compiling those that get imported.
    installer = ["pip", "install", "--quiet", "--no-compile"]
    if WITH_UV:
        run(*installer, "--no-deps", "uv", TORCH)  # pip's settings may choose a build of torch
        installer = ["uv", "pip", "install", "--quiet"]
    run(*installer, TORCH, "--editable", f".{extras}")
    stamp.write_bytes(wanted)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this runs before pip can say so
        sys.exit("ldr needs Python 3.11 or newer.")
    job, *extra = sys.argv[1:] or [""]
    if job not in COMMANDS:
        sys.exit(__doc__)
    install(job)
    for command in COMMANDS[job]:
        run(*command, *extra)
    if job == "demo":
        print(f"\nThe `ldr` command is in {PYTHON.parent}. Activate {ENVIRONMENT} to use it.")


if __name__ == "__main__":
    main()

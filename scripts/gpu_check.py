"""Run the CUDA tests, then the CUDA benchmarks. Needs pytest, but neither Hydra nor any data.

Both cover the Triton kernel alone, the default model's step, a whole default fit, and predicting
and adapting with `device=`.
"""

import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
_MINUTES = 9
_STAGES = {
    "tests": ["-m", "pytest", "--quiet", "tests/test_cuda.py", "tests/test_cuda_serving.py"],
    "benchmarks": ["scripts/benchmark_speed.py", "--device", "cuda"],
}


def main() -> int:
    if not torch.cuda.is_available():
        print(f"No GPU: torch {torch.__version__} sees no CUDA device, so nothing was checked.")
        return 1
    deadline, failed = time.monotonic() + 60 * _MINUTES, []
    for stage, words in _STAGES.items():
        try:
            left = deadline - time.monotonic()
            subprocess.run([sys.executable, *words], cwd=ROOT, timeout=left, check=True)
        except subprocess.TimeoutExpired:
            failed.append(f"The {stage} did not end within {_MINUTES} minutes in all.")
        except subprocess.CalledProcessError:
            failed.append(f"The {stage} failed.")
    print("\n".join(failed) or f"All passed on {torch.cuda.get_device_name()}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

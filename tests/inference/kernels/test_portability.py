"""The CPU kernels on other processors, and where their cache cannot be written."""

import platform
from pathlib import Path

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.slow  # each test compiles from scratch

GATHER = """
import numpy as np
from ldr.inference.kernels.cpu.layout import LANES, gather
print(gather(np.ones((1, 1, 1)), np.zeros((1, LANES), int)).mean())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "")], ids=["AVX2", "SSE2"]
)
def test_the_kernels_equal_the_reference_without_avx512(name, features):
    """Numba is told to compile for an older processor, which has other lanes and tiles."""
    older = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert (
        python("-c", "from ldr.inference.kernels.cpu.vector import LANES; print(LANES)", **older)
        == "8\n"
    )
    files = [Path(__file__).with_name(f"test_{x}.py") for x in ("vector", "cpu_solver", "fused")]
    files.append(ROOT / "tests/likelihoods/test_predictive.py")
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, **older)


def test_with_nowhere_to_cache_they_still_run_and_say_so_once():
    Path("file").touch()
    nowhere = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": f"{Path.cwd()}/file/cache",
    }
    printed = python("-c", GATHER, **nowhere)
    assert printed.startswith("1.0\n") and printed.count("cannot be saved") == 1


def test_a_full_disk_costs_only_the_cache():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    printed = python("-B", "-c", limit + GATHER, NUMBA_CACHE_DIR=str(Path.cwd()))
    assert printed.startswith("1.0\n") and "cannot be saved" in printed
    assert python("-c", GATHER, NUMBA_CACHE_DIR=str(Path.cwd())).startswith("1.0\n")


def test_a_damaged_cache_is_compiled_again():
    python("-c", GATHER, NUMBA_CACHE_DIR=str(Path.cwd()))
    for kind in ("nbc", "nbi"):
        (file,) = Path().rglob(f"*.{kind}")
        file.write_bytes(file.read_bytes()[:100])
        assert "Compiling" in python("-c", GATHER, NUMBA_CACHE_DIR=str(Path.cwd()))
    assert python("-c", GATHER, NUMBA_CACHE_DIR=str(Path.cwd())) == "1.0\n"

"""What is decided about a GPU on the host, tried with stand-ins for what torch would report."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import ldr
from ldr import devices
from ldr.ragged.batch import send
from ldr.training import defaults, hardware
from tests.support import fit, network, table, trainer


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Update")


GPUS = {
    "no CUDA build": ((False, False, (9, 0)), "built without CUDA"),
    "old driver": (
        (True, False, (9, 0)),
        r"driver on your system is too old \(found version 12040\)",
    ),
    "old card": ((True, True, (7, 0)), "sm_75 or newer, and the V100 is sm_70"),
}


def pretend(monkeypatch, tmp_path, built, available, capability):
    (tmp_path / "nvidia0").touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])


@pytest.mark.parametrize(("state", "cause"), GPUS.values(), ids=GPUS)
def test_a_gpu_that_cannot_be_used_is_explained(state, cause, monkeypatch, tmp_path, caplog):
    pretend(monkeypatch, tmp_path, *state)
    with pytest.raises(ldr.LDRError, match=cause) as refusal:
        devices.resolve("accelerator", "cuda")
    assert devices.resolve("accelerator", "auto") == "cpu"
    assert str(refusal.value).partition(", but ")[2] in caplog.text

    caplog.clear()
    devices.resolve("accelerator", "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    devices.resolve("accelerator", "auto")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (tmp_path / "nvidia0").unlink()
    devices.resolve("accelerator", "auto")
    assert not caplog.text


def test_a_gpu_that_can_be_used_is(monkeypatch, tmp_path, caplog):
    pretend(monkeypatch, tmp_path, True, True, (8, 9))
    assert devices.resolve("accelerator", "auto") == "cuda" and not caplog.text


def sized(frame, device, ranks=1, backbone=None, **settings):
    data = ldr.TaskDataModule(frame, **settings)
    data.size_batches(device, ldr.LDRModule(backbone=backbone).architecture_for(data), ranks)
    return data


def test_a_gpus_batch_is_the_whole_table_unless_there_is_a_reason():
    frame = table(800, 40)
    assert sized(frame, "cpu").stream.per_pass == 12
    assert sized(frame, "cuda").stream.per_pass == 1
    assert sized(frame, "cuda", ranks=8).stream.per_pass == 4
    assert sized(frame, "cuda", batch_rows=2048).stream.per_pass == 12
    assert sized(frame, "cuda", backbone="mlp").batch_rows == 8192
    assert sized(frame, "cuda", backbone=nn.Linear(5, 2)).batch_rows == 2048


def test_a_gpus_batch_is_bounded_by_its_width():
    dataset = sized(table(800, 40), "cpu").dataset
    wide = network(20_000, 64, 16, 48)
    assert 2048 < defaults.gpu_batch_rows(dataset, wide, 1) < 8192


def test_a_gpu_takes_more_passes_over_a_large_table():
    stream = SimpleNamespace(per_pass=60, tasks=SimpleNamespace(labels=range(500_000)))
    model = network(16, 64, 8, 16)
    assert defaults.steps(stream, model) == 1300
    assert defaults.steps(stream, model, 2, "cuda") == 3000


def test_a_run_that_began_on_a_gpu_keeps_its_batches_on_the_cpu():
    frame = table(300, 40)
    fit(frame, steps=2).trainer.save_checkpoint("last.ckpt")
    saved = torch.load("last.ckpt")
    for began, batches in (("cuda", 1), (None, 5)):  # the first release recorded no device
        saved["ldr"].pop("sized_for")
        saved["ldr"] |= {"sized_for": began} if began else {}
        torch.save(saved, "last.ckpt")
        module, data = ldr.LDRModule.load_from_checkpoint("last.ckpt"), ldr.TaskDataModule(frame)
        trainer(4).fit(module, data, ckpt_path="last.ckpt")
        assert data.stream.per_pass == batches


def test_an_expanded_tensor_is_made_contiguous_before_it_is_pinned(monkeypatch):
    def pin(tensor):  # as torch does it
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(
            tensor
        )
        return SimpleNamespace(to=lambda *_, **__: pinned)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    np.testing.assert_array_equal(send(torch.arange(3).expand(2, 3), "cuda"), [[0, 1, 2]] * 2)


@pytest.mark.parametrize("compiler", [True, False])
def test_without_a_compiler_torchs_own_triton_product_is_switched_off(
    compiler, monkeypatch, tmp_path
):
    disabled = []
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(hardware.sysconfig, "get_path", lambda _: tmp_path)
    monkeypatch.setenv("CC", sys.executable if compiler else "no-such-compiler")
    native = SimpleNamespace(disable_operations=disabled.append)
    monkeypatch.setattr(
        hardware, "torch", SimpleNamespace(backends=SimpleNamespace(python_native=native))
    )
    hardware.prepare(torch.device("cpu"))
    hardware.prepare(torch.device("cuda"))
    assert disabled == ([] if compiler else ["bmm"])

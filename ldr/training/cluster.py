"""This process's place among those that a launcher started, and the Trainer's settings for it."""

import atexit
import os
from typing import Any

import torch
from lightning.pytorch.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.constants import default_pg_timeout

from ldr.errors import LDRError
from ldr.launcher import RENDEZVOUS, Topology


def trainer_settings(topology: Topology, accelerator: str) -> dict[str, Any]:
    """The devices and the strategy for these processes."""
    if topology.size == 1:  # whatever a surrounding SLURM job was given
        return {"devices": 1, "plugins": [LightningEnvironment()]}
    if accelerator == "cuda" and (found := torch.cuda.device_count()) < topology.devices:
        raise LDRError(
            f"{topology.devices} processes on this machine need a GPU each, and torch sees "
            f"{found}. Lower trainer.devices, or the launcher's count."
        )
    slurm = topology.launcher == "srun"
    if slurm and "SLURM_NTASKS_PER_NODE" not in os.environ:
        raise LDRError("Give SLURM --ntasks-per-node, with one task for each GPU.")
    environment = SLURMEnvironment(auto_requeue=False) if slurm else TorchElasticEnvironment()
    strategy = _Strategy(cluster_environment=environment, broadcast_buffers=False)
    return {
        "devices": topology.devices,
        "num_nodes": topology.size // topology.devices,
        "strategy": strategy,
    }


class _Strategy(DDPStrategy):
    """Can meet through a file. Lightning's own meeting point listens on every interface."""

    def setup_distributed(self) -> None:
        if (address := os.environ.get(RENDEZVOUS)) and not torch.distributed.is_initialized():
            torch.distributed.init_process_group(
                torch.distributed.get_default_backend_for_device(self.root_device),
                address,
                timeout=default_pg_timeout,  # Lightning's, where NCCL's own is shorter
                world_size=self.world_size,
                rank=self.global_rank,
                device_id=self.root_device if self.root_device.type == "cuda" else None,
            )
            atexit.register(_leave)  # as Lightning does for a group that it starts
        super().setup_distributed()


def _leave() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()

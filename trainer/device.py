"""Which device a run trains on, and why. No timing decides it, since devices round differently."""

from typing import Literal

import torch
from evalsvc_trainer.dqn.architecture import describe_network
from evalsvc_trainer.muzero.settings import MuZeroSettings
from evalsvc_trainer.plan import Plan
from evalsvc_trainer.settings import TabularSettings

from evalsvc.spec.options import Device
from evalsvc.system.errors import MachineError

LEAST_WORK_FOR_CUDA = 10_000_000
"""Parameters times batch size, from which an MLP should be faster on a GPU. An estimate."""
Chosen = Literal["cpu", "cuda"]


def choose_device(plan: Plan, asked: Device, saved: Chosen | None) -> tuple[Chosen, str]:
    """`saved` is the device of the run being resumed."""
    settings, info = plan.settings, plan.info
    if isinstance(settings, TabularSettings):
        return "cpu", "a table needs no GPU"
    if asked != "cpu" and not torch.cuda.is_available():
        missing = f"torch {torch.__version__} finds no GPU here"
        if asked == "cuda":
            raise MachineError(
                f"CUDA was asked for, but {missing}. "
                "Use --device cpu, or install a CUDA build of torch and check nvidia-smi."
            )
        return "cpu", f"{missing}, though the run began on one" if saved == "cuda" else missing
    if asked != "auto":
        return asked, "it was asked for"
    if saved:
        return saved, "the run was saved there, and another device would round differently"
    if settings.torso != "mlp":
        return "cuda", "convolutions are faster on a GPU"
    if isinstance(settings, MuZeroSettings):
        return "cpu", "a search calls a small network too often to gain from a GPU"
    parameters = describe_network(settings, info.observation, len(info.action_names)).parameters
    network = f"an MLP of {parameters:,} parameters at batch {settings.batch_size}"
    if parameters * settings.batch_size >= LEAST_WORK_FOR_CUDA:
        return "cuda", f"{network} is large enough to gain from a GPU"
    return "cpu", f"{network} is too small to gain from a GPU"

"""Chooses between CUDA and the CPU, and says why."""

from evalsvc.runtime.gpu import first_gpu
from evalsvc.runtime.hardware import cpu_name, library_versions, usable_cores
from evalsvc.spec.options import Device
from evalsvc.spec.results.measurements import Engine, Precision
from evalsvc.system.errors import MachineError

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_LIBRARIES = ("nvidia-cublas", "nvidia-cudnn-cu13")
FEWEST_MULTIPLY_ADDS, MULTIPLY_ADDS_A_CORE = 2_000_000, 1_000_000
"""Below either, a state costs the cores less than CUDA's start and round trips do."""

ChosenEngine = tuple[Engine, str]
"""With the reason, as a phrase."""


def choose_engine(device: Device, multiply_adds: int, precision: Precision) -> ChosenEngine:
    """By the model and the machine alone. Devices can round a near tie differently, so neither a
    timing nor the number of episodes or workers may change the choice."""
    if device == "cpu":
        return engine_on("cpu", precision), "as asked"
    gpu = first_gpu()
    obstacle = gpu.obstacle() if gpu else "no NVIDIA GPU is visible (in Docker, add --gpus all)"
    if device == "cuda":
        if obstacle:
            raise MachineError(f"--device cuda cannot run: {obstacle}. Or use --device cpu.")
        return engine_on("cuda", precision), "as asked"
    if obstacle:
        return engine_on("cpu", precision), obstacle if gpu else "no GPU is visible"
    cores = usable_cores()
    heavy = multiply_adds >= max(FEWEST_MULTIPLY_ADDS, MULTIPLY_ADDS_A_CORE * cores)
    winner = "the GPU is faster than" if heavy else "the GPU is no faster than"
    reason = f"at {multiply_adds:,} multiply-adds a state, {winner} {cores} cores"
    return engine_on("cuda" if heavy else "cpu", precision), reason


def engine_on(device: str, precision: Precision) -> Engine:
    """This machine's; the CPU's if it has no GPU."""
    gpu = first_gpu() if device == "cuda" else None
    if gpu is None:
        return Engine(
            device="cpu",
            device_name=cpu_name(),
            provider=CPU_PROVIDER,
            tf32=False,
            versions=library_versions(),
        )
    return Engine(
        device="cuda",
        device_name=gpu.name,
        provider=CUDA_PROVIDER,
        tf32=precision == "fp16",  # turning it off would keep fp16 from the tensor cores too
        versions=library_versions()
        | library_versions(CUDA_LIBRARIES)
        | {"nvidia-driver": gpu.driver},
    )

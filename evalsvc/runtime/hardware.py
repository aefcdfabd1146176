"""What this machine has."""

import hashlib
import math
import os
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import evalsvc

PLAY_LIBRARIES = (
    "ale-py",
    "box2d",
    "box2d-py",
    "gymnasium",
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "opencv-python-headless",
)


def usable_cores() -> int:
    """The cores that this process may use, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


@cache
def cpu_name() -> str:
    """The model, with its family: clouds give one name to CPUs that round differently."""
    with suppress(OSError, KeyError):
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        pairs = (line.partition(":") for line in first_core.splitlines())
        info = {key.strip(): value.strip() for key, _, value in pairs}
        return f"{info['model name']} (family {info['cpu family']}, model {info['model']})"
    return platform.processor() or platform.machine()


@cache
def library_versions(names: tuple[str, ...] = PLAY_LIBRARIES) -> dict[str, str]:
    """Those of `names` that are installed; by default, all that can change an episode."""
    versions = {"evalsvc": f"{evalsvc.__version__}+{_code_digest()}"}
    for name in names:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


@cache
def _code_digest() -> str:
    """A version number does not change with each edit."""
    root, sha = Path(evalsvc.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        # Git on Windows, and so under WSL, may check the same code out with other line endings.
        sha.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return sha.hexdigest()[:12]


def host_facts() -> dict[str, str]:
    return {
        "cpu": cpu_name(),
        "cores": str(usable_cores()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **library_versions(("duckdb", "onnx", "torch")),
    }

"""The parts of a weight's name. Names only ever choose among readings that shapes allow."""

import re
from itertools import takewhile


def words(name: str) -> set[str]:
    """`net.valueHead2` has net, value and head."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def numbers(name: str) -> tuple[int, ...]:
    return tuple(int(digits) for digits in re.findall(r"[0-9]{1,9}", name))


def stem(name: str) -> str:
    """What `fc1` and `fc2`, or `net.0` and `net.2`, have in common."""
    return re.sub(r"[0-9]+", "#", name)


def slot(name: str) -> tuple[str, int] | None:
    """The container and the position, for a member of an `nn.Sequential`."""
    container, _, last = name.rpartition(".")
    return (container, int(last)) if re.fullmatch(r"[0-9]{1,9}", last) else None


def is_under(name: str, prefix: str) -> bool:
    return not prefix or f"{name}.".startswith(f"{prefix.rstrip('.')}.")


def parent_of(names: list[str]) -> str:
    """The innermost module that holds them all."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def listed(names: list[str], most: int = 6) -> str:
    shown = ", ".join(f"{name:.80}" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def container(name: str) -> str | None:
    """The innermost numbered container around a layer: `blocks` for `blocks.1.fc`."""
    match = re.match(r"(.*)\.[0-9]+(\.|$)", f".{name}")
    return match[1] if match else None


def step_in_name(file_name: str, *, sure: bool = False) -> int | None:
    """The training step in `step-00005000.pt` or `rl_model_5000_steps.zip`.

    Unless `sure`, any last number counts, with `k` and `M` as in `dqn_900k.pth`.
    """
    number = r"(?<![0-9.])([0-9]{1,15}(?:\.[0-9]{1,3}(?=[km]))?)([km](?![a-z]))?"
    patterns = [rf"steps?[-_=]?{number}", rf"{number}[-_]?(?:time)?steps"]
    for pattern in patterns if sure else [*patterns, rf"(?<!-v){number}"]:
        if found := re.findall(pattern, re.sub(r"\.[a-z]\w*$", "", file_name.lower())):
            digits, unit = found[-1]
            return round(float(digits) * {"": 1, "k": 1e3, "m": 1e6}[unit])
    return None

"""Finds in a file the arrays that the user's own module asks for."""

import re
from typing import Any

from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.layers import NOISE, check_parameters
from evalsvc.checkpoints.structure.names import is_under, listed, parent_of, words
from evalsvc.checkpoints.structure.state import flatten, is_target, is_weight, join, online_copy
from evalsvc.checkpoints.structure.unexplained import check_scalers, may_change_q
from evalsvc.checkpoints.tree import Array
from evalsvc.spec.network import Shape
from evalsvc.system.errors import BadInput


def match_arrays(
    wanted: dict[str, Shape], tree: dict[str, Any], observation: Shape, reading: Reading
) -> dict[str, Array]:
    """An array for each key of `wanted`. The two sides may differ by a prefix."""
    state = flatten(tree)
    arrays = state.outside | state.arrays
    names = {key: join("", key) for key in wanted if not key.endswith("num_batches_tracked")}
    if not names:
        raise BadInput("the module has no parameters to load. Check the factory.")
    wrapper = parent_of([*names.values()]).split(".")
    for depth in range(len(wrapper) + 1):
        inner = {key: ".".join(name.split(".")[depth:]) for key, name in names.items()}
        first = next(iter(inner.values()))
        prefixes = [
            prefix
            for prefix in (
                name[: -len(first)].rstrip(".") for name in arrays if name.endswith(first)
            )
            if is_under(prefix, reading.network or "")
            and all(join(prefix, name) in arrays for name in inner.values())
        ]
        if prefixes:
            break
    else:
        missing = [name for name in names.values() if name not in arrays]
        raise BadInput(
            f"the module wants {listed(missing)}, but the file has {listed([*arrays])}. "
            "Name the module's layers as they were named in training."
        )
    prefix = online_copy([prefix for prefix in prefixes if not is_target(prefix)] or prefixes)
    sources = {key: join(prefix, name) for key, name in inner.items()}
    for key, source in sources.items():
        if arrays[source].shape != wanted[key]:
            raise BadInput(
                f"{source} has shape {list(arrays[source].shape)}, but the module's has "
                f"{list(wanted[key])}. Build the module as in training, and check --env."
            )
    unused = [
        name
        for name, array in arrays.items()
        if is_under(name, prefix)
        and (is_weight(name, array) or (name in state.arrays and may_change_q(name, array)))
        and not words(name.rpartition(".")[2]) & NOISE
        # A batch norm that goes by each input's own statistics has no use for its running ones.
        and re.sub(r"running_(mean|var)$", "weight", name) not in sources.values()
        and not is_target(name.removeprefix(prefix))
        and not any(is_under(name, ignored) for ignored in reading.ignore or ())
    ]
    if unused:
        raise BadInput(
            f"the module has no place for {listed(unused)}. Add those layers, or list them "
            "under ignore in a spec."
        )
    state.outside = {name: x for name, x in state.outside.items() if name not in sources.values()}
    check_scalers(state, observation, reading)
    check_parameters(sum(arrays[source].size for source in sources.values()))
    return {key: arrays[source] for key, source in sources.items()}

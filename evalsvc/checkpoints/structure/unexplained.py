"""Refuses a file that holds something which may change Q and which the reading leaves out."""

import math
import re

from evalsvc.checkpoints.reading import SCALING_KEYS, Reading, Undecided, either
from evalsvc.checkpoints.structure.heads import is_levels
from evalsvc.checkpoints.structure.layers import USE_MODEL
from evalsvc.checkpoints.structure.names import is_under, listed, words
from evalsvc.checkpoints.structure.state import StateDict, is_target
from evalsvc.checkpoints.tree import Array
from evalsvc.spec.network import Shape
from evalsvc.system.errors import BadInput


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_OBSERVATIONS = _set("obs ob observation observations state states input inputs pixel pixels")
_STATISTICS = _set("mean means std stds stddev var variance mu sigma scale offset shift min max")
_NORMALISERS = re.compile(r"rms|norm|(normali|standardi)[sz]\w+|(re)?scal(e|er|ing)|preprocessor")
_RESULTS = _set("reward rewards rew ret return returns score scores loss losses q value grad")
_RECORDS = _set("env envs space memory buffer replay history rng random seed action actions lrs")
_COUNTERS = _RESULTS | _set(
    "step steps count counter epoch episode episodes iter iteration frame frames "
    "eps epsilon exploration gamma lr tau best version dummy"
)
_ACTIVATION_KEYS = _set("activation activ act nonlinearity nonlin")
_NOT_RELU = _set("leaky leakyrelu lrelu prelu elu selu gelu silu swish mish tanh sigmoid softplus")
_WEIGHTLESS = re.compile(r"(max|avg)?pool(ing)?|(layer|instance|group)?norm|ln|normali[sz]e")


def check_strays(strays: dict[str, Array]) -> None:
    """An array in the network that no layer explains may change Q, unless it is a counter."""
    if unexplained := [name for name, array in strays.items() if may_change_q(name, array)]:
        raise BadInput(
            f"no dense, convolutional, recurrent or norm layer explains {listed(unexplained)}. If "
            f'Q does not depend on it, set ignore = ["{unexplained[0]:.80}"]; else {USE_MODEL}.'
        )


def may_change_q(name: str, array: Array) -> bool:
    if array.size != 1:
        return array.size > 0 and not is_levels(name, array)
    own = words(name.rpartition(".")[2])
    if own in ({"v", "min"}, {"v", "max"}, {"vmin"}, {"vmax"}):  # the ends of a support
        return False
    return bool(own & _STATISTICS) or (array.dtype.kind == "f" and not own & _COUNTERS)


def check_scalers(state: StateDict, shape: Shape, reading: Reading) -> None:
    """`shape` is an observation's. A stated scaling settles all that is saved of scalers."""
    if reading.stated().keys() & SCALING_KEYS:
        return
    found = [name for name, array in state.outside.items() if _is_scaler(name, array, shape)]
    for name, value in state.settings.items():
        own = words(name.rpartition(".")[2])
        switched_on = value is True and any(map(_NORMALISERS.fullmatch, own))
        if own & _OBSERVATIONS and (switched_on or (type(value) is float and own & _STATISTICS)):
            found.append(name)
    if found := [name for name in found if not _is_ignored(name, reading)]:
        raise BadInput(
            f"it stores {listed(found, 3)}, so observations may have been normalised. Give offset "
            'and divisor in a spec, or scaling = "standard" if they were not.'
        )


def _is_scaler(name: str, array: Array, shape: Shape) -> bool:
    seen = words(name.replace("state_dict", ""))
    observed = seen & _OBSERVATIONS
    if (seen & _RESULTS and not observed) or is_levels(name, array):
        return False
    if any(map(_NORMALISERS.fullmatch, seen)) or (observed and seen & _STATISTICS):
        return True
    if observed or seen & _RECORDS or array.dtype.kind != "f":  # a record of play
        return False
    # Under any other name, it counts if it could scale or mix an observation's entries.
    if len(shape) > 1:
        by_channel = bool(seen & _STATISTICS) and array.size in (1, *shape)
        return by_channel or array.size == math.prod(shape)
    return bool(shape) and shape[0] in array.shape


def check_weightless(state: StateDict, reading: Reading, *, scalar: bool, pools: bool) -> None:
    """A file may name an activation, a pool or a softmax, though none has weights to show it."""
    owners = {name.rpartition(".")[0] for name in (*state.arrays, *state.outside, *state.modules)}
    modules = {
        name: words(name.rpartition(".")[2]) | {name.rpartition(".")[2].lower()}
        for name, pickled in state.modules.items()
        if pickled is None
        and name not in owners
        and is_under(name, state.prefix)
        and not (is_target(name.removeprefix(state.prefix)) or _is_ignored(name, reading))
    }
    for name, seen in modules.items():
        explained = {"pool", "maxpool", "pooling"} if pools and "avg" not in seen else set()
        if any(map(_WEIGHTLESS.fullmatch, seen - explained)) or (scalar and "softmax" in seen):
            raise BadInput(
                f"it lists a module {name:.80}, which has no weights. If Q does not depend on "
                f'it, set ignore = ["{name:.80}"]; else {USE_MODEL}.'
            )
    named = modules | {
        name: words(value) | {value.lower()}
        for name, value in state.settings.items()
        if isinstance(value, str) and words(name.rpartition(".")[2]) & _ACTIVATION_KEYS
    }
    for name, seen in named.items():
        if reading.activation is None and (kinds := seen & _NOT_RELU):
            kind = min(kinds).replace("swish", "silu")
            kind = "leaky_relu" if kind.startswith("l") else kind
            known = [kind] if kind not in ("mish", "softplus") else []
            raise Undecided(
                f"{name:.80} suggests that its activation is {kind}, not ReLU. Set activation "
                f"in a spec, or {USE_MODEL}.",
                either("activation", *known, "relu"),
            )


def _is_ignored(name: str, reading: Reading) -> bool:
    return any(is_under(name, prefix) for prefix in reading.ignore or ())

"""What a file shows of the modules that hold no weights.

A whole pickled module gives their classes and settings. A state dict lists only their names.
"""

from typing import Any

from evalsvc.checkpoints.limits import MAX_MODULES, SAVE_ALONE
from evalsvc.checkpoints.structure.layers import USE_MODEL, FoundLayer
from evalsvc.checkpoints.structure.names import is_under, parent_of, slot
from evalsvc.checkpoints.structure.state import StateDict, join
from evalsvc.checkpoints.tree import Record
from evalsvc.spec.network import Activation
from evalsvc.system.errors import BadInput

TORCH_ACTIVATIONS: dict[str, Activation] = {
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "PReLU": "prelu",
    "ELU": "elu",
    "SELU": "selu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
}
_PASSIVE = {"Flatten", "Unflatten", "Dropout", "Dropout2d", "AlphaDropout", "Identity"}
_NORMS = {"BatchNorm1d", "BatchNorm2d", "LayerNorm"}
_LAYERS = {"Linear", "Conv2d", "Embedding", "LSTM", "GRU", "LSTMCell", "GRUCell"}
_CONTAINERS = {"Sequential", "ModuleList", "ModuleDict", "DataParallel"}
_DEFAULTS: dict[str, Any] = {
    "negative_slope": 0.01,
    "alpha": 1.0,
    "approximate": "none",
    "eps": 1e-5,
    "dilation": [1, 1],
    "ceil_mode": False,
    "groups": 1,
    "max_norm": None,
    "padding_mode": "zeros",
}


def _is_custom(module: Record | None) -> bool:
    return module is not None and not module.origin.module.startswith("torch.nn.modules")


class Modules:
    def __init__(self, state: StateDict) -> None:
        self._listed = state.modules
        root = parent_of(list(state.arrays))
        while root and not _is_custom(state.modules.get(root)):
            root = root.rpartition(".")[0]  # activations may be attributes of an outer class
        self._torch = {
            name: module
            for name, module in state.modules.items()
            if isinstance(module, Record)
            and not _is_custom(module)
            and not module.origin.module.endswith(".loss")
            and is_under(name, root)
        }

    def check(self, *, softmax: bool, pools: bool) -> None:
        """Refuses a pickled module that does something which `Network` cannot describe."""
        if len(self._listed) > MAX_MODULES:
            raise BadInput(f"it holds over {MAX_MODULES:,} modules. {SAVE_ALONE}")
        known = {*TORCH_ACTIVATIONS, *_PASSIVE, *_NORMS, *_LAYERS, *_CONTAINERS}
        known |= {"Softmax", "LogSoftmax"} if softmax else set()
        known |= {"MaxPool2d"} if pools else set()
        for name, module in self._torch.items():
            odd = [key for key, usual in _DEFAULTS.items() if module.get(key, usual) != usual]
            odd = [key for key in odd if (key, module[key]) != ("dilation", 1)]  # a pool's
            if module.origin.name not in known or odd:
                setting = f" with its own {odd[0]}" if odd else ""
                raise BadInput(f"{name} is a {module.origin.name:.40}{setting}; {USE_MODEL}.")

    def kind(self, name: str) -> str | None:
        """A module's class, if it was pickled whole."""
        return self._torch[name].origin.name if name in self._torch else None

    def usual_activation(self) -> Activation | None:
        """What follows a layer whose activation is not shown; null if the file leaves doubt."""
        kinds = {
            name: TORCH_ACTIVATIONS[module.origin.name]
            for name, module in self._torch.items()
            if module.origin.name in TORCH_ACTIVATIONS
        }
        possible = set(kinds.values())
        if all(map(self._is_member, kinds)):  # none is an attribute, so `forward` calls a function
            possible.add("relu")
        return possible.pop() if len(possible) == 1 else None

    def activation_after(self, layer: FoundLayer) -> Activation | None:
        """Null unless the layer sits in a pickled Sequential that goes on after it."""
        for kind in self._kinds_after(layer.name):
            if kind not in _PASSIVE | _NORMS | {"MaxPool2d"}:
                return TORCH_ACTIVATIONS.get(kind, "none" if kind in ("Linear", "Conv2d") else None)
        return None

    def activation_precedes_norm(self, layer: FoundLayer) -> bool | None:
        kinds = [kind for kind in self._kinds_after(layer.name) if kind not in _PASSIVE]
        return kinds[0] in TORCH_ACTIVATIONS if kinds else None

    def ends_its_sequential(self, layer: FoundLayer) -> bool | None:
        """Null if the file does not list its modules."""
        place = slot((layer.norm or layer).name)
        if place is None or layer.name not in self._listed:
            return None
        return join(place[0], str(place[1] + 1)) not in self._listed

    def lacks_activation_module(self, layer: FoundLayer, hidden: tuple[FoundLayer, ...]) -> bool:
        """Whether nothing follows it in a Sequential where something follows the other layers."""
        place = slot((layer.norm or layer).name)
        if place is None or self.activation_after(layer):
            return False
        ends = {slot((x.norm or x).name) for x in hidden}
        weighted = ends | {slot(x.name) for x in hidden}
        if not any(at[0] == place[0] and _next(at) not in weighted for at in ends - {place} if at):
            return False
        return _next(place) in weighted or bool(self.ends_its_sequential(layer))

    def conv_setting(self, layer: FoundLayer, key: str) -> int | None:
        """A pickled convolution's stride or padding."""
        match self._torch[layer.name].get(key) if layer.name in self._torch else None:
            case None:
                return None
            case "valid":
                return 0
            case "same" if layer.shape[2] == layer.shape[3] and layer.shape[2] % 2:
                return layer.shape[2] // 2
            case [int(rows), int(columns)] if rows == columns >= (key == "stride"):
                return rows
        raise BadInput(f"{layer.name} has an uneven {key}; {USE_MODEL}.")

    def _is_member(self, name: str) -> bool:
        return bool(slot(name) or _members(self._torch.get(name.rpartition(".")[0])))

    def _kinds_after(self, name: str) -> list[str]:
        """What runs after a module, as far as the pickled Sequentials around it show."""
        kinds: list[str] = []
        while name:
            name, _, key = name.rpartition(".")
            members = _members(self._torch.get(name))
            if key not in members:
                break
            later = list(members.values())[list(members).index(key) + 1 :]
            kinds += [kind for member in later for kind in _kinds(member)]
        return kinds


def _next(place: tuple[str, int]) -> tuple[str, int]:
    return place[0], place[1] + 1


def _members(module: Record | None) -> dict[str, Record]:
    return module["_modules"] if module and module.origin.name == "Sequential" else {}


def _kinds(module: Record) -> list[str]:
    if module.origin.name != "Sequential":
        return [module.origin.name]
    return [kind for member in _members(module).values() for kind in _kinds(member)]

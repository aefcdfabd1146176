"""What a saved object becomes once it is read as data: dicts, lists, arrays and records."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function that a pickle names."""

    module: str
    name: str


class Record(dict[str, Any]):
    """An object of any class, as its attributes or entries."""

    def __init__(self, origin: Name) -> None:
        self.origin = origin
        self.modules: tuple[str, ...] = ()
        """For a state dict: every submodule's name, with or without weights."""

"""Reads a pickle as data. Nothing that it names is imported or called.

`pickle.Unpickler` with a guarded `find_class` is not enough: a few altered bytes make it allocate
gigabytes for its memo, or hash nested tuples until the stack overflows.
"""

import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import IO, Any

from evalsvc.checkpoints.limits import MAX_PICKLE_STEPS, SAVE_ALONE
from evalsvc.checkpoints.tree import Name
from evalsvc.system.errors import BadInput


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """An object that the pickle would have made, with all that it would have been given."""

    maker: Any
    args: Any
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[str, Any] = field(default_factory=dict)


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINUNICODE", "BINBYTES", "BINBYTES8", "SHORT_BINBYTES", "BYTEARRAY8"),
}
_MAX_KEY = 8


def unpickle(stream: IO[bytes], persistent: Callable[[Any], Any] = lambda _: None) -> Any:
    """The next pickle in `stream`. Sets come back as lists, and every dict key as text."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(start: int) -> list[Any]:
        taken = stack[start:]
        del stack[start:]
        return taken

    arg: Any
    for count, (opcode, arg, _) in enumerate(pickletools.genops(stream)):
        if count > MAX_PICKLE_STEPS:
            raise BadInput(
                f"its pickle has over {MAX_PICKLE_STEPS:,} instructions, as a replay buffer's "
                f"does. {SAVE_ALONE}"
            )
        match code := opcode.name:
            case _ if code in _LITERALS:
                stack.append(arg)
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                memo[arg] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[arg])
            case "MARK":
                marks.append(len(stack))
            case _ if code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(-int(code[-1]))))
            case "TUPLE":
                stack.append(tuple(take(marks.pop())))
            case "LIST" | "FROZENSET":
                stack.append(take(marks.pop()))
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "DICT":
                stack.append(_paired(take(marks.pop())))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = take(-1 if code == "APPEND" else marks.pop())
                (stack[-1].items if isinstance(stack[-1], Call) else stack[-1]).extend(items)
            case "SETITEM" | "SETITEMS":
                pairs = _paired(take(-2 if code == "SETITEM" else marks.pop()))
                (stack[-1].entries if isinstance(stack[-1], Call) else stack[-1]).update(pairs)
            case "GLOBAL":
                stack.append(Name(*arg.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(Name(*map(as_key, take(-2))))
            case "REDUCE" | "NEWOBJ":
                stack.append(Call(*take(-2)))
            case "NEWOBJ_EX":
                stack.append(Call(*take(-3)[:2]))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case "POP":
                stack.pop()
            case "POP_MARK":
                take(marks.pop())
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"unexpected pickle instruction {code}")
    return stack.pop()


def as_key(key: Any) -> str:
    """Text for a key, without hashing or printing a structure of unknown depth."""
    if isinstance(key, tuple) and 1 < len(key) <= _MAX_KEY:  # a Q-table's state, and its action
        flat = (*key[0][: _MAX_KEY + 1], *key[1:]) if isinstance(key[0], tuple) else key
        if len(flat) <= _MAX_KEY and not any(isinstance(x, tuple) for x in flat):
            return f"({', '.join(as_key(int(x) if type(x) is bool else x) for x in flat)})"
    match key:
        case Call(Name(_, "scalar"), (Call(_, ("i8" | "i4", *_)), bytes(value))):  # from numpy
            return str(int.from_bytes(value[:8], "little", signed=True))
    return str(key) if isinstance(key, str | int | float) else f"<{type(key).__name__}>"


def as_dict(pairs: Iterable[Any]) -> dict[str, Any]:
    return {as_key(key): value for key, value in pairs}


def _paired(flat: list[Any]) -> dict[str, Any]:
    return as_dict(zip(flat[::2], flat[1::2], strict=True))

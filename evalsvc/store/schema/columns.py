"""Tables as flat views of a record, so that each field's type is declared only in its model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, JsonValue

Document = dict[str, Any]
"""A record as JSON values."""

# Times are UTC without a zone, because 1.4 clients in Python need pytz to fetch one with a zone.
_SQL_TYPES = {bool: "BOOLEAN", int: "BIGINT", float: "DOUBLE", datetime: "TIMESTAMP"}


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    type: str
    comment: str
    path: tuple[str, ...] = ()
    default: Any = None
    """For a field that a document leaves out."""

    def value(self, item: Any) -> Any:
        for key in self.path[:-1]:
            item = item.get(key) if item is not None else None
        item = item.get(self.path[-1], self.default) if item is not None else None
        return len(item) if isinstance(item, list) and self.type == "BIGINT" else item


@dataclass(frozen=True, slots=True)
class Table:
    """One row for a record of `kind`, or one for `each` item that a function finds in it."""

    name: str
    comment: str
    kind: str
    owner: Column
    fields: tuple[Column, ...]
    each: Callable[[Document], Iterable[Document]] | None = None

    @property
    def columns(self) -> tuple[Column, ...]:
        return (self.owner, *self.fields)

    def rows(self, document: Document) -> Iterator[dict[str, Any]]:
        for item in self.each(document) if self.each else [document]:
            fields = {column.name: column.value(item) for column in self.fields}
            yield {self.owner.name: self.owner.value(document), **fields}


def pick(model: type[BaseModel], comments: Mapping[str, str]) -> tuple[Column, ...]:
    """Columns from `{"path.to.field [as name]": comment}`. `#field` counts a list."""
    columns = []
    for source, comment in comments.items():
        dotted, _, name = source.removeprefix("#").partition(" as ")
        *parents, field = path = tuple(dotted.split("."))
        info = _model_at(model, parents).model_fields[field]
        sql_type = "BIGINT" if source.startswith("#") else _sql_type(info.annotation)
        default = info.default if info.exclude_if else None
        columns.append(Column(name or field, sql_type, comment, path, default))
    return tuple(columns)


def every(
    model: type[BaseModel], at: str = "", *, skip: str = "", **comments: str
) -> tuple[Column, ...]:
    """A column for each field of the model `at` that path. Its description is the comment,
    unless `comments` has one that stands better alone."""
    parents = at.split(".") if at else []
    return pick(
        model,
        {
            ".".join([*parents, name]): comments.get(name) or field.description or name
            for name, field in _model_at(model, parents).model_fields.items()
            if name not in skip.split()
        },
    )


def _model_at(model: Any, path: list[str]) -> Any:
    for name in path:
        model = _plain(model.model_fields[name].annotation)
    return model


def _plain(annotation: Any) -> Any:
    """The type without `| None` and constraints. A choice of types is text."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _plain(arguments[0])
    if origin is Literal:
        return type(arguments[0])
    if origin in (Union, UnionType):
        choices = {_plain(choice) for choice in arguments} - {NoneType}
        return choices.pop() if len(choices) == 1 else str
    return annotation


def _sql_type(annotation: Any) -> str:
    """Anything with no SQL type of its own is kept as JSON text."""
    plain = _plain(annotation)
    if get_origin(plain) is tuple:
        return f"{_sql_type(get_args(plain)[0])}[]"
    if plain == dict[str, JsonValue]:
        return "JSON"
    if get_origin(plain) is dict:
        return f"MAP(VARCHAR, {_sql_type(get_args(plain)[1])})"
    return _SQL_TYPES.get(plain, "VARCHAR")

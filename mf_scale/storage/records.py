"""Turning objects into trees and back, by a schema that each stored class declares.

The schema lists the keys that go in the file, so renaming a field cannot change the format. Each
field's annotation says how its value is converted. A class with an unusual layout defines
`to_tree` and `from_tree` itself instead.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from inspect import signature
from types import UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch

from mf_scale.runtime.devices import dtype_name

Class = TypeVar("Class", bound=type)


class Key(NamedTuple):
    """A key in the file, and the field that it holds.

    An optional key is left out while its field has the default value. Add new fields that way: old
    files then need no migration, and the checksums that identify checkpoints do not change.
    """

    name: str
    field: str
    is_optional: bool = False


class Tag(NamedTuple):
    """A key with a fixed value. On loading, tags tell the subclasses of a base class apart."""

    name: str
    value: object


class Codec(NamedTuple):
    """A special conversion for fields that are annotated `Annotated[type, Codec(...)]`."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


_SCHEMAS: dict[type, list[Key | Tag]] = {}
_CODECS: dict[type, Codec] = {
    np.ndarray: Codec(lambda array: torch.from_numpy(np.array(array)), torch.Tensor.numpy),
    torch.dtype: Codec(dtype_name, partial(getattr, torch)),
}
_annotations: Callable[[type], dict[str, Any]] = cache(partial(get_type_hints, include_extras=True))


def stored(*keys: str | Key | Tag, without: tuple[str, ...] = ()) -> Callable[[Class], Class]:
    """Declare a class's keys, in the file's order. `without` names the fields that are not saved."""
    schema = [Key(key, key) if isinstance(key, str) else key for key in keys]

    def declare(kind: Class) -> Class:
        listed = {key.field for key in schema if isinstance(key, Key)}.union(without)
        if unmatched := listed ^ signature(kind).parameters.keys():
            raise TypeError(
                f"{kind.__name__} and its schema disagree about {sorted(unmatched)}; for a renamed "
                "field, keep the file's key with Key(old_name, new_name)."
            )
        _SCHEMAS[kind] = schema
        return kind

    return declare


def to_tree(value: Any, annotation: Any = None) -> Any:
    if value is None:
        return None
    if codec := _codec(annotation):
        return codec.dump(value)
    if hasattr(value, "to_tree"):
        return value.to_tree()
    if type(value) in _SCHEMAS:
        return dict(_entries(value))
    return [to_tree(item) for item in value] if isinstance(value, list | tuple) else value


def from_tree(annotation: Any, node: Any, **unsaved: Any) -> Any:
    """`unsaved` gives values to fields that are not in the file, at any depth."""
    if node is None:
        return None
    if codec := _codec(annotation):
        return codec.load(node)
    for member in _members(annotation):
        if (sequence := get_origin(member)) in (list, tuple) and isinstance(node, list):
            return sequence(from_tree(get_args(member)[0], item, **unsaved) for item in node)
        if hasattr(member, "from_tree"):
            return member.from_tree(node)
        for kind, schema in _SCHEMAS.items() if isinstance(node, dict) else ():
            tags = (key for key in schema if isinstance(key, Tag))
            if member in kind.__mro__ and all(node.get(name) == value for name, value in tags):
                return _built(kind, node, unsaved)
    return node


def _entries(record: Any) -> Iterator[tuple[str, Any]]:
    kind = type(record)
    for key in _SCHEMAS[kind]:
        if isinstance(key, Tag):
            yield key
            continue
        value = getattr(record, key.field)
        if not key.is_optional or value != signature(kind).parameters[key.field].default:
            yield key.name, to_tree(value, _annotations(kind)[key.field])


def _built(kind: type, node: Any, unsaved: dict[str, Any]) -> Any:
    annotations = _annotations(kind)
    fields = {name: value for name, value in unsaved.items() if name in annotations}
    for key in _SCHEMAS[kind]:
        if isinstance(key, Key) and (key.name in node or not key.is_optional):
            fields[key.field] = from_tree(annotations[key.field], node[key.name], **unsaved)
    return kind(**fields)


def _codec(annotation: Any) -> Codec | None:
    first = _members(annotation)[0]
    return get_args(first)[1] if get_origin(first) is Annotated else _CODECS.get(first)


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)

"""Turning objects into trees and back.

A stored class has a key for each field, so renaming a field changes the format. Each field's
annotation says how its value is converted. A class with an unusual layout defines `to_tree` and
`from_tree` itself instead.
"""

from collections.abc import Callable
from functools import cache, partial
from inspect import signature
from types import UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch

from mf_scale.runtime.devices import dtype_name

Class = TypeVar("Class", bound=type)


class _Schema(NamedTuple):
    tags: dict[str, str]
    fields: list[str]


class Codec(NamedTuple):
    """A special conversion for fields that are annotated `Annotated[type, Codec(...)]`."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


_SCHEMAS: dict[type, _Schema] = {}
_CODECS: dict[type, Codec] = {
    np.ndarray: Codec(lambda array: torch.from_numpy(np.array(array)), torch.Tensor.numpy),
    torch.dtype: Codec(dtype_name, partial(getattr, torch)),
}
_annotations: Callable[[type], dict[str, Any]] = cache(partial(get_type_hints, include_extras=True))


def stored(*, without: tuple[str, ...] = (), **tags: str) -> Callable[[Class], Class]:
    """Let a class be saved, `without` some fields. `tags` tell the subclasses of one base apart."""

    def declare(kind: Class) -> Class:
        fields = [name for name in signature(kind).parameters if name not in without]
        _SCHEMAS[kind] = _Schema(tags, fields)
        return kind

    return declare


def to_tree(value: Any, annotation: Any = None) -> Any:
    if value is None:
        return None
    if codec := _codec(annotation):
        return codec.dump(value)
    if hasattr(value, "to_tree"):
        return value.to_tree()
    if schema := _SCHEMAS.get(type(value)):
        annotations = _annotations(type(value))
        fields = {name: to_tree(getattr(value, name), annotations[name]) for name in schema.fields}
        return schema.tags | fields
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
            if member in kind.__mro__ and schema.tags.items() <= node.items():
                return _built(kind, node, unsaved)
    return node


def _built(kind: type, node: Any, unsaved: dict[str, Any]) -> Any:
    """A field that the tree lacks gets its default."""
    annotations = _annotations(kind)
    fields = {name: value for name, value in unsaved.items() if name in annotations}
    for name in node.keys() & _SCHEMAS[kind].fields:
        fields[name] = from_tree(annotations[name], node[name], **unsaved)
    return kind(**fields)


def _codec(annotation: Any) -> Codec | None:
    first = _members(annotation)[0]
    return get_args(first)[1] if get_origin(first) is Annotated else _CODECS.get(first)


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)

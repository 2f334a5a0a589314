"""Telling one example's value from a collection that holds one for each example."""

from collections.abc import Iterable, Mapping
from typing import TypeGuard


def is_row(value: object) -> TypeGuard[Mapping[str, object]]:
    """`datasets` holds an undecoded picture as a dictionary too."""
    return isinstance(value, Mapping) and set(value) != {"bytes", "path"}


def is_encoded(value: object) -> bool:
    """Text, bytes, a dictionary or an open file: one value, though Python can loop over it."""
    return isinstance(value, str | bytes | bytearray | memoryview | Mapping) or hasattr(value, "read")


def is_several(values: object) -> TypeGuard[Iterable[object]]:
    """True of a list, a dataset's column or a stack of arrays; false of one picture."""
    return isinstance(values, Iterable) and not is_encoded(values) and getattr(values, "ndim", 1) in (1, 4)


def depth(nested: object) -> int:
    """How deeply lists, a dataset's columns or an array's axes nest."""
    if hasattr(nested, "ndim"):
        return nested.ndim
    return 1 + depth(next(iter(nested), None)) if hasattr(nested, "__getitem__") and is_several(nested) else 0


def listed(values: object) -> list[object]:
    """The items of any collection or array, or a single value alone."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]

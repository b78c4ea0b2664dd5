"""Tags say where an element of a stand-in comes from: its row, and its column among those of the stand-in's value.

A tag is an int64. Each axis of the rows has a field with one bit for each coordinate, and the column lies above those
fields. So the OR of some tags shows whether they meet in one row. An element that all rows share sets no bit.
"""

import functools
from collections.abc import Sequence

import numpy as np

MAX_AXES, MAX_COLUMNS = 5, 2**20

_FIELD_BITS = 8
_ROW_BITS = MAX_AXES * _FIELD_BITS


def tagged(rows: np.ndarray | int, columns: np.ndarray | int) -> np.ndarray:
    return np.asarray(rows | np.asarray(columns, np.int64) << _ROW_BITS)


def rows_of(tags: np.ndarray) -> np.ndarray:
    return np.asarray(tags & (1 << _ROW_BITS) - 1)


def columns_of(tags: np.ndarray) -> np.ndarray:
    return np.asarray(tags >> _ROW_BITS)


def field(axis: int) -> int:
    """The bits of one axis. The first axis has the highest, so that rows sort in row-major order."""
    return (1 << _FIELD_BITS) - 1 << (MAX_AXES - 1 - axis) * _FIELD_BITS


def every_row(sizes: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    """The row bits of a tensor that has just these axes, flattened."""
    coordinates = [(field(axis) & -field(axis)) << np.arange(sizes[axis]) for axis in axes]
    return functools.reduce(np.bitwise_or.outer, coordinates, np.zeros((), np.int64)).ravel()


def spanned_axes(tags: np.ndarray) -> tuple[int, ...]:
    bits = np.bitwise_or.reduce(tags, None)
    return tuple(axis for axis in range(MAX_AXES) if bits & field(axis))


def mixed_axes(merged: np.ndarray) -> tuple[int, ...]:
    """The axes along which any of these ORs of tags has met more than one row."""
    return tuple(axis for axis in range(MAX_AXES) if np.any((bits := merged & field(axis)) & bits - 1))


def axes_along(tags: np.ndarray, dim: int) -> tuple[int, ...]:
    """The axes of the rows that one axis of a stand-in runs along."""
    return mixed_axes(np.bitwise_or.reduce(tags, dim)) if tags.ndim else ()


def runs_over_rows(tags: np.ndarray, dim: int) -> bool:
    return bool(axes_along(tags, dim))


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct key first occurs, in order, and for every key its number among them.

    In that order the columns of one group stay together.
    """
    _, first, inverse = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[inverse].reshape(keys.shape)

"""A cluster of programs that multicast. Its shape is known only at run time, so that one kernel serves them all.

The programs take a block of tiles, and count down it first. In a cluster of 2×2:

    0  2      Programs 0 and 1 have the same columns, and take turns to load that operand for both.
    1  3      Programs 1 and 3 have the same rows, and do likewise with the other operand.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...runtime.frontend import aggregate, is_none

CLUSTER_SHAPES = (1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)


class Cluster(NamedTuple):
    """The logarithms to base 2 of its rows and its columns of tiles."""

    log_rows: Any
    log_columns: Any


@aggregate
class Sharers:
    """The `count` programs that take turns to load an operand. `mask` has a bit for each, and this one has `turn`."""

    count: tl.tensor
    turn: tl.tensor
    mask: tl.tensor


@triton.jit
def log_size(cluster: Cluster) -> tl.tensor:
    """Of a cluster, or of None, which is one program."""
    return 0 if is_none(cluster) else cluster.log_rows + cluster.log_columns


@triton.jit
def place_in(cluster: Cluster) -> tl.tuple:
    """This program's row and column."""
    rank = tl.program_id(0) & ((1 << log_size(cluster)) - 1)
    return rank & ((1 << cluster.log_rows) - 1), rank >> cluster.log_rows


@triton.jit
def sharers_of_operands(cluster: Cluster) -> tl.tuple:
    """Those of the operand along a tile's rows, and those of the one along its columns."""
    row, column = place_in(cluster)
    rows, columns = 1 << cluster.log_rows, 1 << cluster.log_columns
    first_row = tl.where(rows == 1, 0b1111, 0b0101) & ((1 << (rows * columns)) - 1)
    return Sharers(columns, column, first_row << row), Sharers(rows, row, ((1 << rows) - 1) << (rows * column))

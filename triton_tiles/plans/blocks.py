"""Plans an epilogue whose blocks and groups of columns fit in no one tile, as a norm's do with a cast to fp8.

A first kernel has whole groups in its tiles, and a later one whole blocks. Where a group is the whole row, the first
stores only the row's statistics, and the later one reads the arguments again.
"""

from collections.abc import Sequence

from ..epilogues.ir.program import BLOCK_REDUCTIONS, GROUP_REDUCTIONS, Output, Program
from ..epilogues.ir.runs import with_uniform_results
from ..epilogues.ir.splitting import extracted, results_from_blocks
from .builder import PlanBuilder
from .column_groups.columns import as_columns
from .store import Store
from .strided import COUNTING, Strided, dense_strides

_ACROSS_COLUMNS = ("exchange", *GROUP_REDUCTIONS)
_LARGEST_TILE = 128 * 128  # elements, which one program holds in registers


def fits_one_kernel(store: Store) -> bool:
    """Whether a tile can be one block and hold whole groups of columns too."""
    rows, columns = store.block
    if columns > 1:
        return not store.is_padded and store.group <= columns
    return rows == 1 or store.group == 1 or rows * store.group <= _LARGEST_TILE


def split_stores(builder: PlanBuilder, store: Store) -> list[Store]:
    """Stores to run in this order, which may need splitting in turn. All inputs are among the arguments."""
    program, later = store.program, results_from_blocks(store.program)
    if across := {x for x, node in program.numbered_nodes() if node.op in _ACROSS_COLUMNS} & program.from_blocks:
        return _through_workspaces(builder, store, program.dependents_of(across))
    earlier = [index for index in range(len(program.outputs)) if index not in later]
    outputs, results = [program.outputs[i] for i in earlier], [store.results[i] for i in earlier]
    (*leading, n), per_row, seconds = store.shape, _row_statistics(store), []
    groups = n // store.group

    for width in dict.fromkeys(_width(store, store.results[index]) for index in later):
        indices, shape = [i for i in later if _width(store, store.results[i]) == width], (*leading, groups * width)
        arguments = {value: _plain(store, x, width) for value, x in enumerate(store.arguments)}
        readable = {value for value, x in arguments.items() if x} | per_row
        inputs, second = extracted(program, [program.outputs[i] for i in indices], _computed(program, readable))
        for value in (value for value in inputs if not arguments.get(value)):
            in_groups, dtype = (*leading, groups, 1 if value in per_row else width), program.dtype_of(value)
            workspace = builder.workspace(in_groups, dtype)
            outputs.append(Output(value, dtype))
            results.append(as_columns(workspace, in_groups, store.group))
            flat = (*leading, groups * in_groups[-1])
            arguments[value] = workspace._replace(shape=flat, strides=dense_strides(flat)).broadcast_to(shape)
        written = [_plain_result(store, index, width) for index in indices]
        seconds.append(Store(second, tuple(filter(None, map(arguments.get, inputs))), tuple(written)))

    if not outputs:
        return seconds
    first = store._replace(program=program.giving(outputs), results=tuple(results))
    return [first.reordered(first.program.used_inputs, range(len(results))), *seconds]


def _through_workspaces(builder: PlanBuilder, store: Store, later: set[int]) -> list[Store]:
    """Store in full the blocks' reductions that `later` values work on across columns, as in a norm's derivative."""
    program, nodes = store.program, dict(store.program.numbered_nodes())
    if store.block[1] > 1:
        raise ValueError(f"the epilogue works across {store.filled} columns after a reduction over blocks of columns")
    stored = [value for value, node in nodes.items() if node.op in BLOCK_REDUCTIONS and value not in later]
    workspaces = [builder.workspace(store.shape, nodes[x].dtype).broadcast_to(store.shape) for x in stored]
    first = store._replace(program=program.giving(Output(x, nodes[x].dtype) for x in stored), results=tuple(workspaces))
    inputs, rest = extracted(program, program.outputs, nodes.keys() - stored)
    arguments = dict(enumerate(store.arguments)) | dict(zip(stored, workspaces, strict=True))
    second = store._replace(program=with_uniform_results(rest), arguments=tuple(arguments[x] for x in inputs))
    return [first.reordered(first.program.used_inputs, range(len(stored))), second]


def _width(store: Store, result: Strided) -> int:
    """The columns that a result has for each group. One of blocks of columns is made from the whole group."""
    return result.grouping.width if result.grouping else store.filled if store.block[1] > 1 else store.group


def _row_statistics(store: Store) -> set[int]:
    """The reductions of whole rows, and what is computed from them alone."""
    found, constants = set[int](), set[int]()
    if store.shape[-1] > store.group:
        return found
    for value, node in store.program.numbered_nodes():
        if node.op in GROUP_REDUCTIONS and node.parameters[0] == store.group:
            found.add(value)
        elif not node.parameters and constants.issuperset(node.operands):
            constants.add(value)
        elif not node.parameters and (found | constants).issuperset(node.operands):
            found.add(value)
    return found


def _computed(program: Program, readable: set[int]) -> set[int]:
    """What the later kernel computes: the blocks' programs, and all that is elementwise in what it can read."""
    found = set[int]()
    for value, node in program.numbered_nodes():
        if value not in readable and node.op not in _ACROSS_COLUMNS and (readable | found).issuperset(node.operands):
            found.add(value)
    return found | program.from_blocks


def _plain(store: Store, x: Strided, width: int) -> Strided | None:
    """The tensor with `width` plain columns for each group, if one stride steps through them all."""
    groups, grouping = store.shape[-1] // store.group, x.grouping
    shape: Sequence[int] = (*x.shape[:-1], groups * width)
    if not grouping:
        return x._replace(shape=tuple(shape)) if not x.strides[-1] or width == store.group else None
    is_even = groups == 1 or grouping.between == width * grouping.within or width == 1
    if x.slot == COUNTING or grouping.width != width or grouping.repeat > 1 or not is_even:
        return None
    stride = grouping.within if width > 1 else grouping.between
    return x._replace(shape=tuple(shape), strides=(*x.strides[:-1], stride), grouping=None)


def _plain_result(store: Store, index: int, width: int) -> Strided:
    result = store.results[index]
    if store.program.outputs[index].block[1] > 1:  # it has a stride for each block, and no groups
        return result._replace(shape=(*result.shape[:-1], store.shape[-1] // store.group * width))
    if not (plain := _plain(store, result, width)):
        raise ValueError("the epilogue reduces a value over blocks of rows and then across its groups; do that outside")
    return plain

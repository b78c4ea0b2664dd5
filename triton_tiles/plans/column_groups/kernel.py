"""Plans an epilogue over groups of columns in a kernel of its own: in a copy, or after a product."""

from ...epilogues.ir.program import Output, Program
from ..blocks import fits_one_kernel, split_stores
from ..builder import PlanBuilder
from ..pointwise import launch_down_rows, launch_pointwise
from ..store import Store
from ..strided import Strided, merge_axes
from .columns import as_columns


def launch_groups(builder: PlanBuilder, store: Store, why: str) -> None:
    """Run a store stage that has all its inputs among its arguments."""
    if not fits_one_kernel(store):
        for part in split_stores(builder, store):
            launch_groups(builder, part, f"{why}, and blocks of {store.block[0]}x{store.block[1]} in a kernel apart")
        return
    if store.has_blocks:  # whose rows are those of one matrix
        launch_pointwise(builder, store, why)
        return
    store = _with_rows_merged(store)
    if not any(output.reduction and not x.strides[-2] for output, x in zip(store.program.outputs, store.results)):  # noqa: B905
        launch_pointwise(builder, store, why)
        return
    longest = max(range(len(store.shape) - 1), key=store.shape.__getitem__)
    order = [*(axis for axis in range(len(store.shape) - 1) if axis != longest), longest, -1]
    launch_down_rows(builder, store.reshaped(lambda tensor: tensor.select(order)), why)


def _with_rows_merged(store: Store) -> Store:
    """In as few leading axes as possible, but at least one."""
    heads = merge_axes([tensor.select(range(len(store.shape) - 1)) for tensor in store.tensors])
    return store.with_tensors(
        [
            tensor._replace(
                shape=(*(head.shape or [1]), tensor.shape[-1]), strides=(*(head.strides or [0]), tensor.strides[-1])
            )
            for head, tensor in zip(heads, store.tensors, strict=True)
        ]
    )


def through_workspace(builder: PlanBuilder, store: Store) -> tuple[Store, Store]:
    """A store that writes the bare accumulators to workspaces, and one that reads them there and runs the epilogue."""
    count, size, filled = store.accumulators, store.group, store.filled
    dtype, (*leading, columns) = store.program.inputs[0], store.shape
    shape = (*leading, columns // size, filled)
    sums = [builder.workspace(shape, dtype) for _ in range(count)]
    bare = Program((dtype,) * count, (), tuple(Output(index, dtype) for index in range(count)))
    arguments = (*(as_columns(x, shape, size, 1) for x in sums), *store.arguments)
    return Store(bare, (), tuple(map(_flattened, sums))), store._replace(arguments=arguments)


def _flattened(x: Strided) -> Strided:
    """Contiguous groups as plain columns."""
    shape = (*x.shape[:-2], x.shape[-2] * x.shape[-1])
    return x._replace(shape=shape, strides=(*x.strides[:-2], 1)).broadcast_to(shape)

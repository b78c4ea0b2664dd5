"""A matrix product as both GEMM kernels see it, and split-K, which both can do."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ...epilogues.program import Output, Program
from ..builder import PlanBuilder
from ..pointwise import launch_pointwise
from ..store import Store
from ..strided import VECTOR_BYTES, Strided, ceil_div, dense_strides, merge_axes


class Product(NamedTuple):
    """`a` is (*batch, M, K), each of `bs` is (*batch, K, N), and the store's tensors are (*batch, M, N)."""

    a: Strided
    bs: tuple[Strided, ...]
    store: Store
    promotes: bool = False  # whether sums of fp8 products are moved to fp32 as they grow
    in_place: bool = False  # whether the result may be one of the arguments

    def rows(self, start: int, count: int) -> "Product":
        store = self.store.reshaped(lambda tensor: tensor.narrowed(-2, start, count))
        return self._replace(a=self.a.narrowed(-2, start, count), store=store)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.a.shape[:-2]

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.a.shape[-2], self.bs[0].shape[-1], self.a.shape[-1]

    @property
    def accumulator(self) -> torch.dtype:
        return self.store.program.inputs[0]

    @property
    def multiplies(self) -> int:
        return math.prod((*self.batch, *self.mnk, len(self.bs)))


def make_product(a: Strided, bs: Sequence[Strided], store: Store) -> Product:
    """Fold into M every leading axis that the weights do not vary along, and merge the other batch axes."""
    *batch, m, n = store.shape
    k = a.shape[-1]
    # Each tensor as (*batch, M, ...), so that its last one or two axes can be set aside.
    tensors = [
        a.broadcast_to((*batch, m, k)),
        *(b.broadcast_to((*batch, k, n)).inserted(len(batch), m) for b in bs),
        *store.tensors,
    ]
    leading = len(batch) + 1
    heads = merge_axes([tensor.select(range(leading)) for tensor in tensors])
    if not heads[0].shape or any(head.strides[-1] for head in heads[1 : 1 + len(bs)]):
        heads = [head.inserted(len(head.shape), 1) for head in heads]
    a, *rest = (
        head._replace(shape=head.shape + tensor.shape[leading:], strides=head.strides + tensor.strides[leading:])
        for head, tensor in zip(heads, tensors, strict=True)
    )
    bs = [b.select([*range(len(b.shape) - 3), -2, -1]) for b in rest[: len(bs)]]
    return Product(a, tuple(bs), store.with_tensors(rest[len(bs) :]))


def padded(builder: PlanBuilder, shape: Sequence[int], dtype: torch.dtype, pitch_bytes: int = VECTOR_BYTES) -> Strided:
    """A workspace whose rows start at multiples of `pitch_bytes`."""
    step = pitch_bytes // dtype.itemsize
    stored = (*shape[:-1], ceil_div(shape[-1], step) * step)
    return builder.workspace(stored, dtype)._replace(shape=tuple(shape), strides=dense_strides(stored))


@contextmanager
def split_k(builder: PlanBuilder, product: Product, splits: int) -> Iterator[Store]:
    """The store for the kernel launched inside. With several splits, it has one more batch axis in front.

    The kernel then stores bare sums, and a second one adds them in order and runs the epilogue once.
    """
    if splits == 1:
        yield product.store
        return
    dtype, count = product.accumulator, len(product.bs)
    partials = tuple(padded(builder, (splits, *product.store.shape), dtype) for _ in range(count))
    yield Store(Program((dtype,) * count, (), tuple(Output(index, dtype) for index in range(count))), (), partials)
    launch_pointwise(builder, product.store, f"sum of {splits} parts of K, then the epilogue", partials)

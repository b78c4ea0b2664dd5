"""`GemmSpec`: a sum of products over `Operand`s, and the tensors and integers that stand for it in an op's schema.

It reads only shapes and types, so an op fills it with tensors, and a plan with their `Strided` descriptions.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from ...language import formats
from ...layouts import ColumnMajorInterleaved, RowMajorInterleaved

M, N, K = range(3)
FORMATS = {"fp8": formats.FP8.value, "int4": formats.INT4.value, "mxfp4": formats.MXFP4.value}
VERSION = 2

_PRESENT, _TRANSPOSED, _GATHERED, _PACKED, _QUANTIZED = 1, 2, 4, 8, 16  # an operand's flags in the settings


class Storage(NamedTuple):
    """How a quantised tensor of so many `columns` lies in its data, its scales and perhaps its zero points."""

    format: int
    block_rows: int
    block_columns: int
    columns: int
    has_zero_points: int

    @property
    def tensors(self) -> int:
        return 2 + self.has_zero_points

    @property
    def name(self) -> str:
        return next(name for name, number in FORMATS.items() if number == self.format)

    @property
    def bits(self) -> int:
        return 8 if self.name == "fp8" else 4


class Packing(NamedTuple):
    """How a matrix is packed: which axis is interleaved, and the matrix's size along it. Its data shows the rest."""

    axis: int
    size: int


class Operand(NamedTuple):
    """A matrix, or a batch of them. It is its `data`, unless it is quantised, packed or gathered."""

    data: Any
    storage: Storage | None = None
    scales: Sequence[Any] = ()  # of a quantised one, followed by any zero points
    packing: Packing | None = None
    rows: Any = None  # int32 indices, which make it `data[rows]`
    is_transposed: bool = False  # applies last, and only to a quantised or a gathered one

    @classmethod
    def of(cls, x: Any) -> "Operand":
        return x if isinstance(x, Operand) else cls(x)

    @property
    def is_plain(self) -> bool:
        return not self.storage and not self.packing and self.rows is None

    @property
    def tensors(self) -> list[Any]:
        return [self.data, *self.scales] if self.rows is None else [self.data, *self.scales, self.rows]

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.data.shape
        if self.packing:
            return (rows, self.packing.size) if self.packing.axis else (self.packing.size, rows)
        if self.storage:
            columns = self.storage.columns
        if self.rows is not None:
            rows = self.rows.shape[0]
        return (*batch, columns, rows) if self.is_transposed else (*batch, rows, columns)

    @property
    def mT(self) -> "Operand":
        return Operand(self.data.mT) if self.is_plain else self._replace(is_transposed=not self.is_transposed)

    @property
    def packed_layout(self) -> RowMajorInterleaved | ColumnMajorInterleaved:
        assert self.packing is not None
        return (ColumnMajorInterleaved if self.packing.axis else RowMajorInterleaved)(int(self.data.shape[2]))


class Term(NamedTuple):
    """`a @ b` for each accumulator. The first term of a sum has every `b`, and the others may have None."""

    a: Any
    bs: tuple[Any, ...]

    @property
    def operands(self) -> list[Any]:
        return [x for x in (self.a, *self.bs) if x is not None]


class Groups(NamedTuple):
    """`offsets` cut one axis of a product into groups. Each of `biases` is (groups, N), for one accumulator.

    Rows or columns past the last offset get accumulators of zero. With `skips_rest` they are not written at all.
    Every offset is known to be a multiple of `multiple_of`.
    """

    offsets: Any
    biases: Sequence[Any] = ()
    skips_rest: bool = False
    multiple_of: int = 1


class GemmSpec(NamedTuple):
    """One or two accumulators, each the sum of its `terms`' products. The largest term comes first."""

    terms: tuple[Term, ...]
    groups: Groups | None = None
    fast_accum: bool = False  # fp8 sums may stay in the tensor cores' short accumulator, and bf16 ones be rounded

    @property
    def operands(self) -> list[Operand]:
        return [x for term in self.terms for x in term.operands]

    @property
    def is_plain(self) -> bool:
        return len(self.terms) == 1 and not self.groups and all(x.is_plain for x in self.operands)

    @property
    def dtype(self) -> torch.dtype:
        """The type that is multiplied, and that quantised operands stand for: any plain `a`'s, or else bfloat16."""
        return next((term.a.data.dtype for term in self.terms if not term.a.storage), torch.bfloat16)

    @property
    def ragged_axis(self) -> int | None:
        """An operand that has it is one matrix, and any other has a matrix for each group."""
        if not self.groups:
            return None
        a, (b, *_) = self.terms[0]
        return N if len(a.shape) == 3 else M if len(b.shape) == 3 else K

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the accumulators."""
        a, b = self.terms[0].a.shape, self.terms[0].bs[0].shape
        if not self.groups:
            return product_shape(a, b)
        return (self.groups.offsets.shape[0], a[-2], b[-1]) if self.ragged_axis == K else (a[-2], b[-1])

    def encode(self) -> tuple[list[Any], tuple[int, ...]]:
        """The op's operands and settings. Exported programs store these, so a spelling never changes its meaning.

        A plain product is `()`, or `(1,)` with fast accumulation. Any other starts with its version negated.
        """
        tensors = [tensor for x in self.operands for tensor in x.tensors]
        if self.is_plain:
            return tensors, (1,) if self.fast_accum else ()
        skips_rest = bool(self.groups and self.groups.skips_rest)
        settings = [-VERSION, int(self.fast_accum), int(skips_rest), len(self.terms), len(self.terms[0].bs)]
        settings += [field for a, bs in self.terms for x in (a, *bs) for field in _encode_operand(x)]
        settings += [self.groups.multiple_of] if self.groups and self.groups.multiple_of > 1 else []
        tensors += [self.groups.offsets, *self.groups.biases] if self.groups else []
        return tensors, tuple(settings)

    @classmethod
    def decode(cls, tensors: Iterable[Any], settings: Sequence[int]) -> "GemmSpec":
        """With `range(count)` for the tensors, it tells the place of each."""
        if tuple(settings) in ((), (1,)):
            a, *bs = map(Operand, tensors)
            return cls((Term(a, tuple(bs)),), fast_accum=bool(settings))
        if settings[0] < -VERSION:
            raise ValueError(
                f"the product's settings are of version {-settings[0]}, and this release of triton_tiles reads only up "
                f"to version {VERSION}; upgrade it"
            )
        given, fields, terms = iter(tensors), iter(settings), []
        try:
            version, fast_accum, skips_rest, term_count, weights = [next(fields) for _ in range(5)]
            for _ in range(term_count):
                left = _decode_operand(given, fields)
                terms.append(Term(left, tuple([_decode_operand(given, fields) for _ in range(weights)])))
        except (StopIteration, TypeError):
            terms = []
        rest, multiple = tuple(given), list(fields)
        if not terms or version != -VERSION or len(multiple) > bool(rest) or min(multiple, default=2) < 2:
            raise ValueError(f"the settings {tuple(settings)} do not describe a product of these operands")
        groups = Groups(rest[0], rest[1:], bool(skips_rest), *multiple) if rest else None
        return cls(tuple(terms), groups, bool(fast_accum))


def _encode_operand(x: Operand | None) -> list[int]:
    if x is None:
        return [0]
    flags = _PRESENT | _TRANSPOSED * x.is_transposed | _GATHERED * (x.rows is not None)
    flags |= _PACKED * bool(x.packing) | _QUANTIZED * bool(x.storage)
    return [flags, *(x.packing or ()), *(x.storage or ())]


def _decode_operand(tensors: Iterator[Any], fields: Iterator[int]) -> Operand | None:
    if not (flags := next(fields)):
        return None
    packing = Packing(*islice(fields, len(Packing._fields))) if flags & _PACKED else None
    storage = Storage(*islice(fields, len(Storage._fields))) if flags & _QUANTIZED else None
    data, *scales = [next(tensors) for _ in range(max(storage.tensors, 1) if storage else 1)]
    rows = next(tensors) if flags & _GATHERED else None
    return Operand(data, storage, tuple(scales), packing, rows, bool(flags & _TRANSPOSED))


def product_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """The shape of torch.matmul's result."""
    if len(a) == 0 or len(b) == 0 or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"a of shape {tuple(a)} cannot be multiplied by b of shape {tuple(b)}")
    batch = []
    for axis in range(-max(len(a), len(b)), -2):
        ours, theirs = a[axis] if -axis <= len(a) else 1, b[axis] if -axis <= len(b) else 1
        if ours != 1 and theirs != 1 and ours != theirs:
            raise ValueError(f"the batch axes of a of shape {tuple(a)} and b of shape {tuple(b)} do not broadcast")
        batch.append(theirs if ours == 1 else ours)
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))

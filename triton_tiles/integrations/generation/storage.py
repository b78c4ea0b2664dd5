"""One call's keys and values. They are moved out of transformers' cache after the prompt, and back at the end."""

from typing import Any

import torch
from torch import Tensor

from .attention import StepCache

LEAST_GROWTH = 256  # tokens. Past four times that, the storage grows by a quarter.


class _Layer:
    """The token at position `p` is in slot `p % capacity`. Only a sliding window's storage ever wraps round."""

    def __init__(self, theirs: Any, dtype: torch.dtype, length: int, room: int) -> None:
        self._theirs, self._window = theirs, theirs.sliding_window if theirs.is_sliding else None
        self._their_types = theirs.keys.dtype, theirs.values.dtype
        self.tensors = [self._allocated(x, room, dtype) for x in (theirs.keys, theirs.values)]
        for ours, given in zip(self.tensors, (theirs.keys, theirs.values), strict=True):
            parts = self._in_order(ours, length, given.shape[2])
            for part, source in zip(parts, given.split([part.shape[2] for part in parts], 2), strict=True):
                part.copy_(source)
        theirs.keys = theirs.values = None

    @property
    def capacity(self) -> int:
        return self.tensors[0].shape[2]

    def _allocated(self, like: Tensor, room: int, dtype: torch.dtype) -> Tensor:
        batch, heads, _, size = like.shape
        return like.new_empty(batch, heads, min(room, self._window or room), size, dtype=dtype)

    def _in_order(self, tensor: Tensor, length: int, count: int) -> list[Tensor]:
        """One or two views, which hold the last `count` of `length` tokens."""
        first = (length - count) % self.capacity
        wrapped = first + count - self.capacity
        return [tensor[:, :, first : first + count], *([tensor[:, :, :wrapped]] if wrapped > 0 else [])]

    def grow(self, room: int) -> None:
        if (capacity := self.capacity) != self._window:
            grown = [self._allocated(x, room, x.dtype) for x in self.tensors]
            for new, old in zip(grown, self.tensors, strict=True):
                new[:, :, :capacity] = old
            self.tensors = grown

    def give_back(self, length: int) -> None:
        """As transformers would have left it: a window's cache lacks the place of the next token."""
        count = min(length, self._window - 1) if self._window else length
        parts = [self._in_order(x, length, count) for x in self.tensors]
        joined = [torch.cat(each, 2) if len(each) > 1 else each[0] for each in parts]
        self._theirs.keys, self._theirs.values = map(Tensor.to, joined, self._their_types)
        if self._window:
            self._theirs.cumulative_length = length
        self.tensors = []


class CacheStorage:
    """Points a step's `table` at the contents of transformers' `cache`. The call takes up to `most_steps` steps."""

    def __init__(self, cache: Any, table: StepCache, padding_mask: Tensor | None, most_steps: int) -> None:
        self.length: int = cache.get_seq_length()
        self._table, self._longest = table, self.length + most_steps
        self._room = self._next_room()
        self._layers: list[_Layer] = []
        device = table.sequence.device
        self._mask = None if padding_mask is None else padding_mask.to(device, torch.bool).contiguous()
        mask = (0, 0) if self._mask is None else (self._mask.data_ptr(), self._mask.shape[1])
        _write(table.sequence, [self.length, *mask])
        try:
            for index in range(len(table.dtypes)):
                self._layers.append(_Layer(cache.layers[index], table.dtypes[index], self.length, self._room))
        except BaseException:
            self.give_back()
            raise
        self._publish()

    def make_room(self) -> None:
        """For one more token."""
        if self.length == self._room:
            self._room = self._next_room()
            for layer in self._layers:
                layer.grow(self._room)
            self._publish()

    def give_back(self) -> None:
        """The first `length` tokens."""
        for layer in self._layers:
            layer.give_back(self.length)

    def _next_room(self) -> int:
        return min(self.length + max(LEAST_GROWTH, self.length // 4), self._longest)

    def _publish(self) -> None:
        rows = [[*(x.data_ptr() for x in layer.tensors), layer.capacity, 0] for layer in self._layers]
        _write(self._table.storage[: len(rows)], rows)


def _write(tensor: Tensor, values: list[Any]) -> None:
    """In the stream's order, without waiting for it."""
    tensor.copy_(torch.tensor(values, device="cpu", pin_memory=tensor.is_cuda), non_blocking=True)

"""Finds the calls after a tensor that can be one epilogue."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..ops.common.arguments import OPERAND_TYPES
from .calls import PERMUTES, REDUCTIONS, RESHAPES, can_compute_in, is_unused_item, layout_of, suits_an_epilogue
from .graph import is_view, leaves, name_of, value_of
from .lowering import MOST_CALLS, Region, lowered

MOST_CALLS_IN_A_NORM = 64


class RegionFinder(NamedTuple):
    """For epilogues that compute in `dtype`. A result that `keeps_strides` must lie in memory as it was traced."""

    leading: tuple[int, ...]
    dtype: torch.dtype
    keeps_strides: set[Node]

    def after(self, sources: Sequence[Node], is_available: Callable[[Node], bool]) -> Region | None:
        """The largest region that holds all users of the `sources`, and reads besides only what `is_available`."""
        users = [user for source in sources for user in source.users]
        candidates = [[]] if len(sources) == 1 else list[list[Node]]()
        candidates += self._closed(sources, users, is_available, MOST_CALLS)
        return self._largest(sources, candidates, is_norm=False)

    def norm(self, source: Node, first: Node, is_available: Callable[[Node], bool]) -> Region | None:
        """The largest region from `first` on that holds a reduction, and reads `source` and what `is_available`."""
        closed = self._closed([source], [first], is_available, MOST_CALLS_IN_A_NORM)
        candidates = [calls for calls in closed if REDUCTIONS.intersection(map(name_of, calls))]
        return self._largest([source], candidates, is_norm=True)

    def arithmetic(
        self, source: Node, first: Node, is_available: Callable[[Node], bool], excluded: set[Node]
    ) -> Region | None:
        """As `norm`, with or without a reduction. It holds at least two calls that compute, and no `excluded` one."""
        closed = self._closed([source], [first], is_available, MOST_CALLS_IN_A_NORM)
        candidates = [calls for calls in closed if excluded.isdisjoint(calls) and sum(map(_computes, calls)) > 1]
        candidates = [calls for calls in candidates if self._can_end(calls[-1], self._width(source))]
        if not self._largest([source], candidates[:1], is_norm=True):  # often `first` is what ended an epilogue
            return None
        return self._largest([source], candidates, is_norm=True)

    def _closed(
        self, sources: Sequence[Node], first: Sequence[Node], is_available: Callable[[Node], bool], most: int
    ) -> Iterator[list[Node]]:
        """Ever longer lists of calls, of which only the last is read from outside.

        Calls join in the graph's order. When none is left waiting, all that the earlier ones computed has been used up.
        A call whose input is neither inside nor available waits for that to join first.
        """
        calls, inside = list[Node](), set(sources)
        seen, waiting = set(first), sorted(set(first))
        while waiting and len(seen) <= most:
            node = waiting[0]
            if following := [x for x in node.all_input_nodes if x not in inside and not is_available(x)]:
                if seen.intersection(following):
                    return
            elif self._can_join(node, inside):
                calls.append(heapq.heappop(waiting))
                inside.add(node)
                if not waiting:
                    yield list(calls)
                following = [x for x in node.users if x not in seen and not is_unused_item(x)]
            else:
                return
            seen.update(following)
            for each in following:
                heapq.heappush(waiting, each)

    def _can_join(self, node: Node, inside: set[Node]) -> bool:
        inputs = [x for source in node.all_input_nodes if source in inside for x in leaves(value_of(source))]
        others = [value_of(source) for source in node.all_input_nodes if source not in inside]
        tensors = [*inputs, *leaves(value_of(node))]
        if not (inputs and suits_an_epilogue(node) and all(isinstance(x, Tensor) for x in [*tensors, *others])):
            return False
        layouts = [layout_of(x.shape, self.leading) for x in tensors]
        if not all(x and x.columns for x in layouts) or len({x.device for x in tensors}) > 1:
            return False
        if name_of(node) in PERMUTES:
            before, after = (x.permute(layout.order) for x, layout in zip(tensors, layouts, strict=True))
            return (before.shape, before.stride()) == (after.shape, after.stride())
        # All that the call changes must come after the last leading axis.
        count = max(layouts[0].order[: len(self.leading)]) + 1
        return len({x.shape[:count] for x in tensors}) == 1 and can_compute_in(node, self.dtype)

    def _largest(self, sources: Sequence[Node], candidates: list[list[Node]], is_norm: bool) -> Region | None:
        """The longest usually lowers. If not, bisect: a call that no epilogue has spoils all that are longer."""
        width = self._width(sources[0])
        candidates = [calls for calls in candidates if self._can_end([*sources, *calls][-1], width)]
        found, low, high, index = None, 0, len(candidates), len(candidates) - 1
        while low < high:
            if region := lowered(sources, candidates[index], self.leading, self.dtype, is_norm):
                found, low = region, index + 1
            else:
                high = index
            index = (low + high) // 2
        return found

    def _can_end(self, node: Node, width: int) -> bool:
        x = value_of(node)
        if not (isinstance(x, Tensor) and x.dtype in OPERAND_TYPES and self._width(node) == width):
            return False
        return node not in self.keeps_strides or x.permute(layout_of(x.shape, self.leading).order).is_contiguous()

    def _width(self, node: Node) -> int:
        return value_of(node).numel() // math.prod(self.leading)


def _computes(node: Node) -> bool:
    return not is_view(node) and name_of(node) not in RESHAPES | {"contiguous"}

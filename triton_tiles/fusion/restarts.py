"""Runs a fused function whose steps may take a path that their probes did not, and starts again unfused if one does."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .expected_results import UnexpectedResult, check_after_step
from .guards import Guards
from .snapshots import Snapshot, containers_in


class _AttributeSet(Exception):
    """A step has set what the block's `forward` reads."""


class Restarts:
    """For one trace. The state that it takes back is that of the block's modules and of the `objects` that it reads."""

    def __init__(self, block: nn.Module, objects: Sequence[Any], guards: Guards) -> None:
        attributes = [vars(x) for x in dict.fromkeys(block.modules())] + [vars(x) for x in objects]
        hooks = {id(x) for each in attributes for name, x in each.items() if name.startswith("_") and "hooks" in name}
        self._containers = [x for x in containers_in(attributes) if id(x) not in hooks]
        self._buffers = [x._buffers for x in block.modules() if x._buffers]
        self._guards, self._name = guards, type(block).__name__

    def run(self, fused: Callable[[], Any], unfused: Callable[[], Any], values: list[Any], tensors: list[Any]) -> Any:
        """The `values` are the call's, and the `tensors` those that the guards gave."""
        snapshot = Snapshot(self._containers)
        writable = [*values, *tensors, *(x for buffers in self._buffers for x in buffers.values())]
        versions = _versions(writable)

        def is_as_traced() -> bool:
            now = self._guards.tensors()
            return now is not None and all(map(operator.is_, now, tensors))

        def check() -> None:
            if not is_as_traced():
                raise _AttributeSet

        token = check_after_step.set(check)
        try:
            return fused()
        except (UnexpectedResult, _AttributeSet):
            has_set = not is_as_traced()
        finally:
            check_after_step.reset(token)
        if has_set and _versions(writable) != versions:
            raise self._error("has also written to a tensor")
        snapshot.restore()
        if not is_as_traced():
            raise self._error("it is a global's or a class's")
        result = unfused()
        if has_set and is_as_traced():
            raise self._error("does not set it when it is called again")
        return result

    def _error(self, why: str) -> RuntimeError:
        return RuntimeError(
            f"a function that {self._name}.forward calls has set an attribute that this forward reads, and {why}, so "
            "the fused block cannot take that back. Set it before calling the block, or exclude the block in convert"
        )


def _versions(values: list[Any]) -> list[int]:
    return [x._version for x in values if isinstance(x, Tensor) and not x.is_inference()]

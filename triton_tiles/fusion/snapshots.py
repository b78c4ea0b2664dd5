"""Takes back what a `forward` has set, where that `forward` is about to run again."""

from collections.abc import Iterable, Sequence
from typing import Any

_KINDS = (dict, list, set)


def containers_in(holders: Sequence[Any]) -> list[Any]:
    """The holders, and the dictionaries, lists and sets inside them at any depth, each once."""
    found, pending = dict[int, Any](), [*holders]
    while pending:
        if id(container := pending.pop()) not in found:
            found[id(container)] = container
            pending += [x for x in _contents(container) if issubclass(type(x), _KINDS)]
    return [*found.values()]


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class Snapshot:
    """The containers' items, and not what those hold in turn."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._containers = [*containers]
        self._copies = [dict(x) if isinstance(x, dict) else [*x] for x in self._containers]

    def restore(self) -> bool:
        """Returns whether any had changed."""
        pairs = zip(self._containers, self._copies, strict=True)
        changed = [(x, was) for x, was in pairs if [*map(id, _contents(x))] != [*map(id, _contents(was))]]
        for container, was in changed:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(was)
        return bool(changed)

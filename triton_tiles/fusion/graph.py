"""How a block's `forward` is held in a `torch.fx.Graph`, whose leading sizes are symbols.

Besides placeholders and the output there are only `call_function` nodes. In a node's `meta`:

- "val" is its fake tensor, or a sequence of them, whose items each have a `getitem` node;
- "is_parameter" says that it is a module's tensor, or computed from those alone;
- "is_buffer" says that it is a module's tensor other than a parameter;
- "linear" is a `LinearCall` if it calls a linear layer, whose input is the first argument;
- "is_of_a_router" marks the calls from a product to `topk`, and "is_gradient_free" a kernel of `gradient_free`;
- "stays_torchs" marks a call whose last bit matters.

An argument that depends on the symbolic sizes is a `SizeProduct`.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.immutable_collections import immutable_dict, immutable_list

BELOW_SYMBOLS = 1000  # every symbolic size stands as a larger number


class Untraceable(BaseException):
    """The `forward` does what a graph cannot hold. Not an `Exception`, which that `forward` might catch."""


class Misfit(Untraceable):
    """Its shapes may be at fault, and so it may be traced with fewer symbolic sizes."""


class SetsState(Untraceable):
    """It sets an attribute. No function round that can be a step, though a probe of other sizes may not see it."""


class LinearCall(NamedTuple):
    """Its `tensors` are "weight", and any of "scales" and "zero_points", "bias", and LoRA's "down" and "up"."""

    tensors: dict[str, Node]
    is_transposed: bool = False
    storage: Any = None  # of a quantised weight
    lora_scale: float = 1.0
    lora_dropout: float = 0.0
    recipe: Any = None  # of a layer in fp8


@dataclass(frozen=True)
class SizeProduct:
    """`factor` times some of the symbolic sizes."""

    factor: int
    symbols: tuple[int, ...]

    def evaluate(self, sizes: Sequence[int] | Mapping[int, int]) -> int:
        return self.factor * math.prod([sizes[symbol] for symbol in self.symbols])


class Primes:
    """In the fake tensors, a large prime stands for each symbolic size. So every size shows what it is made of."""

    def __init__(self, count: int, avoided: Collection[int], least: int = BELOW_SYMBOLS) -> None:
        """No prime divides one of the `avoided`."""
        primes = (n for n in range(least, 9999) if all(n % d for d in range(2, min(n, 100))))
        self._unused = (n for n in primes if all(x % n for x in avoided if x))
        self.primes: list[int] = []
        self.extend_to(count)

    def extend_to(self, count: int) -> None:
        self.primes += [next(self._unused) for _ in range(count - len(self.primes))]

    def monomial(self, size: int) -> SizeProduct:
        symbols = []
        for symbol, prime in enumerate(self.primes):
            while size and size % prime == 0:
                size //= prime
                symbols.append(symbol)
        return SizeProduct(size, tuple(symbols))

    def symbols_in(self, shape: Sequence[int]) -> set[int]:
        return {symbol for size in shape for symbol in self.monomial(size).symbols}


def leaves(tree: Any) -> Iterator[Any]:
    if type(tree) in (tuple, list, immutable_list):
        for each in tree:
            yield from leaves(each)
    elif type(tree) in (dict, immutable_dict):
        yield from leaves(list(tree.values()))
    elif type(tree) is slice:
        yield from (tree.start, tree.stop, tree.step)
    else:
        yield tree


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Unlike torch's pytrees, this looks into slices and into no one's registered classes."""
    if type(tree) is tuple:
        return tuple([mapped(function, each) for each in tree])
    if type(tree) in (list, immutable_list):
        return [mapped(function, each) for each in tree]
    if type(tree) in (dict, immutable_dict):
        return {key: mapped(function, each) for key, each in tree.items()}
    if type(tree) is slice:
        return slice(function(tree.start), function(tree.stop), function(tree.step))
    return function(tree)


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def name_of(node: Node) -> str:
    """Of the function that it calls, with no underscores round it."""
    return getattr(node.target, "__name__", "").strip("_")


def is_parameter(node: Node) -> bool:
    return node.meta.get("is_parameter", False)


def add_call(graph: Graph, function: Any, args: Sequence[Any], kwargs: Any = None, value: Any = None) -> Node:
    """A node at the graph's insertion point. The `function` may be any callable, with a name or without."""
    node = graph.create_node("call_function", function, tuple(args), kwargs, name="call")
    sources = node.all_input_nodes
    node.meta.update(val=value, is_parameter=bool(sources) and all(map(is_parameter, sources)))
    return node


def exits_of(graph: Graph) -> list[Node]:
    """The nodes by which tensors reach the block's caller."""
    return [*graph.find_nodes(op="call_function", target=operator.setitem), graph.output_node()]


def is_view(node: Node) -> bool:
    """Whether the node's tensors all share memory with its first input."""
    source = value_of(node.all_input_nodes[0]) if node.all_input_nodes else None
    results = list(leaves(value_of(node)))
    if type(source) in (tuple, list):
        return node.target is operator.getitem
    return isinstance(source, Tensor) and all(
        isinstance(x, Tensor) and x.untyped_storage() is source.untyped_storage() and x is not source for x in results
    )

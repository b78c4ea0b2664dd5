"""Turns a graph into a Python function, with torch.fx's code generator."""

import keyword
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import fx

from .graph import SizeProduct, add_call, leaves, mapped


def generate(graph: fx.Graph) -> Callable[..., Any]:
    """A function of the list of symbolic sizes, and then of the graph's inputs."""
    writer = _Writer()
    for node in graph.nodes:
        writer.copy(node)
    code = writer.graph.python_code("self")
    names = code.globals | {x.__name__: x for x in writer.globals}
    namespace = {name: x.value if isinstance(x, _Global) else x for name, x in names.items()}
    exec(compile(code.src, "<fused block>", "exec"), namespace)
    return partial(namespace["forward"], None)  # fx writes a method, which never reads its `self`


def function_of(
    inputs: Sequence[fx.Node],
    calls: Sequence[fx.Node],
    results: Sequence[fx.Node],
    target_of: Callable[[fx.Node], Any] = operator.attrgetter("target"),
) -> Callable[..., Any]:
    """Some of a graph's calls, which take no symbolic size, as a function that gives a tuple."""
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {x: graph.placeholder("input") for x in inputs}
    for call in calls:
        copies[call] = add_call(graph, target_of(call), *fx.map_arg((call.args, call.kwargs), copies.__getitem__))
    graph.output(tuple(copies[x] for x in results))
    return partial(generate(graph), ())


class _Global:
    """A function or a constant, which the source only names. fx would spell it out, and look it up at each call."""

    def __init__(self, name: str, value: Any) -> None:
        self.__name__, self.value = name, value

    def __repr__(self) -> str:
        return self.__name__

    def __call__(self) -> None:
        """fx takes only a callable as a target."""


class _Writer:
    """Copies a graph into one whose source holds none of the user's text, but for keywords that are plain names."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.globals: list[_Global] = []
        self._sizes = self.graph.placeholder("sizes")
        self._copies: dict[fx.Node | SizeProduct, fx.Node] = {}

    def copy(self, node: fx.Node) -> None:
        args, kwargs = tuple(map(self._argument, node.args)), {k: self._argument(x) for k, x in node.kwargs.items()}
        if node.op == "placeholder":
            self._copies[node] = self.graph.placeholder(f"input_{len(self._copies)}")
        elif node.op == "output":
            self.graph.output(args[0])
        elif node.target is operator.getitem:
            self._copies[node] = self.graph.call_function(operator.getitem, args)
        elif all(map(_is_plain_name, kwargs)):
            self._copies[node] = self.graph.call_function(self._global(node.target), args, kwargs)
        else:
            arguments: Any = self._global(node.target), args, self._argument(node.kwargs)
            self._copies[node] = self.graph.call_function(_call, arguments)

    def _argument(self, x: Any) -> Any:
        if isinstance(x, fx.Node):
            return self._copies[x]
        if isinstance(x, SizeProduct):
            return self._size(x)
        if isinstance(x, dict):
            return {self._global(key): self._argument(each) for key, each in x.items()}
        if isinstance(x, list):
            return [self._argument(each) for each in x]
        if _is_constant(x):
            return x if x is None or type(x) is int else self._global(x)
        return tuple(map(self._argument, x)) if type(x) is tuple else mapped(self._argument, x)

    def _size(self, size: SizeProduct) -> fx.Node:
        if size not in self._copies:
            product, *others = [self.graph.call_function(operator.getitem, (self._sizes, i)) for i in size.symbols]
            factors: list[Any] = others if size.factor == 1 else [*others, size.factor]
            for factor in factors:
                product = self.graph.call_function(operator.mul, (product, factor))
            self._copies[size] = product
        return self._copies[size]

    def _global(self, value: Any) -> _Global:
        self.globals.append(_Global(f"global_{len(self.globals)}_", value))
        return self.globals[-1]


def _is_constant(x: Any) -> bool:
    """Whether every call can be given this one object."""
    if type(x) is tuple:
        return all(map(_is_constant, x))
    return not isinstance(x, list | dict) and not any(isinstance(each, fx.Node | SizeProduct) for each in leaves(x))


def _is_plain_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)

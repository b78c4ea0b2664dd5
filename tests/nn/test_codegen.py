"""The function that is generated from a graph."""

import math

from torch import fx

from triton_tiles.fusion.codegen import generate
from triton_tiles.fusion.graph import SizeProduct, add_call


def arguments(*args, **kwargs):
    return args, kwargs


def generated(*args, **kwargs):
    graph = fx.Graph()
    graph.output(add_call(graph, arguments, (graph.placeholder("x"), *args), kwargs))
    return generate(graph)


def test_text_stays_text():
    text = "a = 1); raise SystemExit  # '\"\n"
    for name in (text, "lambda", "\N{LATIN SMALL LIGATURE FI}", "__debug__", "plain"):
        assert generated(text, {text: [text]}, **{name: text})([], 7) == ((7, text, {text: [text]}), {name: text})


def test_sizes_and_constants():
    function = generated((SizeProduct(3, (0, 1)), -math.inf), slice(None, SizeProduct(1, (1,))), [-1])
    assert function([2, 5], 7) == ((7, (30, -math.inf), slice(None, 5), [-1]), {})
    assert function([2, 5], 7)[0][3] is not function([2, 5], 7)[0][3]

"""Converted models under torch.compile, where their linear layers run on our kernels and the rest is the compiler's."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import triton_tiles as tt
from tests.nn.families import assert_agree, loss_and_gradients, twins
from tests.nn.test_families import assert_as_accurate
from tests.support import DEVICE, kernels_of, randn, recording


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("family", "autocast", "layers"), [("qwen2", None, 7), ("vit", torch.bfloat16, 4)], ids=str)
def test_a_layer_compiles_whole(family, autocast, layers, backend):
    torch.compiler.reset()
    ours, theirs = twins(family)
    layer = ours.blocks[0] if family == "vit" else ours.model.layers[0]
    layer.compile(fullgraph=True, backend=backend)
    with recording() as plans:
        found = loss_and_gradients(ours, autocast)
    if autocast:
        assert_as_accurate(found, loss_and_gradients(theirs, autocast), loss_and_gradients(theirs.double()))
    else:
        assert_agree(found, loss_and_gradients(theirs.double()))
    products = sum(name.endswith("_gemm") for name in kernels_of(plans))
    of_patches = 2 if family == "vit" else 0  # the image needs no gradient
    assert products == 3 * (layers + 1) + of_patches  # with the head


def test_under_autocast_only_a_weights_gradient_is_written_in_fp32():
    results = []

    def backward(graph, _):
        products = graph.graph.find_nodes(op="call_function", target=torch.ops.triton_tiles.gemm.default)
        results.extend((tuple(y.shape), y.dtype) for node in products for y in node.meta["val"])
        return make_boxed_func(graph)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward)
    layer = torch.compile(tt.nn.Linear(16, 24, device=DEVICE), fullgraph=True, backend=backend)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = layer(randn(5, 16, grad=True))
    y.sum().backward()
    assert results == [((5, 16), torch.bfloat16), ((24, 16), torch.float32)]


def test_a_bias_gradient_is_left_for_the_compiler_to_fuse():
    targets = []

    def backward(graph, _):
        targets.extend(node.target for node in graph.graph.nodes)
        return make_boxed_func(graph)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward)
    layer, gradient = tt.nn.Linear(16, 24, device=DEVICE), randn(2, 5, 24)
    torch.compile(layer, fullgraph=True, backend=backend)(randn(2, 5, 16)).backward(gradient)
    assert torch.ops.triton_tiles.pointwise.default not in targets
    torch.testing.assert_close(layer.bias.grad, gradient.double().sum((0, 1)).float())


def with_other_strides(graph, _):
    """A backend that does what Inductor may: it gives a product every matrix column-major."""

    def product(operands, *rest):
        return torch.ops.triton_tiles.gemm([x.mT.contiguous().mT for x in operands], *rest)

    (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.triton_tiles.gemm.default)
    node.target = product
    graph.recompile()
    return make_boxed_func(graph)


@pytest.mark.parametrize("backend", ["other strides", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["int4", "packed"])
def test_an_operand_that_is_made_in_the_graph_may_have_any_strides(kind, backend):
    def of_int4(x, words, scales):
        return tt.linear(x, tt.Quantized((words.t() ^ 5).contiguous(), scales, "int4", (1, 32)))

    def of_packed(x, weight):
        data = weight.view(16, 4, 24).mT.contiguous()
        return tt.matmul(x, tt.Packed(data, tt.layouts.RowMajorInterleaved(4), (64, 24)))

    words = torch.randint(-(2**31), 2**31, (8, 24), dtype=torch.int32, device=DEVICE)
    function, given = (of_int4, (words, randn(24, 2))) if kind == "int4" else (of_packed, (randn(64, 24),))
    x = randn(5, 64)
    torch.compiler.reset()
    backend = backend if backend == "inductor" else aot_autograd(fw_compiler=with_other_strides)
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend=backend)(x, *given), function(x, *given))

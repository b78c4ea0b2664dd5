"""Plans the two passes of attention."""

import math

import torch

from ...epilogues.autodiff.derivative import Wanted, derive
from ...epilogues.ir.composition import identity
from ...epilogues.ir.program import Program
from ...kernels.attention.backward import Incoming, Softmax, key_gradients, query_gradients
from ...kernels.attention.forward import Results, attend
from ...kernels.attention.parts import Statistics
from ...language import View
from ...runtime.plan import Plan
from ..job import Job
from ..pointwise import launch_pointwise
from ..store import allocate_results, store_into, store_stage
from ..strided import Strided, dense_strides, spanning_view
from .problem import HEADS_INNER, AttentionProblem, any_length_view, each_of, padded

_MOST_SUMS = 256  # for each key, in a program's registers
_SUMS_TILING = (1, 1024), 4


def plan_forward(job: Job) -> Plan:
    """The results are the output, any logsumexp, any weights, and perhaps what the backward pass needs."""
    problem, saves = AttentionProblem(job), job.settings[2]
    attention, builder, (batch, heads, m, _) = problem.attention, problem.builder, problem.shape
    shape = batch, heads, m, problem.heads.value_size
    output = builder.result(shape, problem.dtype, dense_strides(shape, HEADS_INNER * attention.has_heads_inner))
    logsumexp = any_length_view(builder.result(shape[:3], attention.logsumexp)) if attention.logsumexp else None
    weights = any_length_view(builder.result(problem.shape, attention.weights)) if attention.weights else None
    copy = statistics = None
    if saves:
        copy = spanning_view(builder.result(shape, problem.dtype))
        pairs = [builder.result((2, batch, heads, padded(m)), dtype) for dtype in (torch.float32, torch.int32)]
        statistics = _statistics(*pairs)
    results = Results(spanning_view(output), copy, logsumexp, weights)
    arguments = problem.operands, problem.scoring(), problem.sinks, problem.dropout, results, statistics
    problem.launch(attend, arguments, "scores, softmax and the sum of values")
    return builder.finish()


def _statistics(statistics: Strided, ranges: Strided) -> Statistics:
    return Statistics(*each_of(statistics), *each_of(ranges))


def plan_backward(job: Job) -> Plan:
    """The results are the gradients of the query, the key, the value, any sinks, and the `trained` arguments.

    Those of the sinks and the arguments have four axes, and the first is not yet summed where the sinks are broadcast.
    """
    problem, trained = AttentionProblem(job), job.settings[2]
    tensors, builder, shape = problem.tensors, problem.builder, problem.shape
    query_gradient, key_gradient, value_gradient = (_result_like(problem, x) for x in tensors[:3])
    sink_gradient = tensors.sinks and builder.result((*shape[:3], 1), tensors.sinks.dtype).select(range(3))
    if trained:
        program = _derivative(job.program, tuple(_wanted(job, index, shape) for index in trained))
        store = store_into(allocate_results(builder, program, shape), program, shape, job.arguments)

    scoring = problem.scoring()
    derivative = scoring._replace(epilogue=problem.function(_derivative(job.program, (Wanted(0, torch.float32),))))
    softmax = Softmax(scoring, derivative, problem.dropout, _statistics(tensors.statistics, tensors.ranges))
    optional = tensors.logsumexp_gradient, tensors.weights_gradient
    incoming = Incoming(spanning_view(tensors.output_gradient), *(x and any_length_view(x) for x in optional))
    deltas = spanning_view(builder.workspace((*shape[:2], padded(shape[2])), torch.float32))

    written = deltas, spanning_view(query_gradient), sink_gradient and any_length_view(sink_gradient)
    arguments = problem.operands, spanning_view(tensors.output), softmax, problem.sinks, incoming, *written
    if trained:
        with store_stage(builder, store, problem.tiling(query_gradients)[:2]) as stage:
            problem.launch(query_gradients, (*arguments, stage), "the gradients of the queries and of a bias")
    else:
        problem.launch(query_gradients, (*arguments, None), "the queries' gradient")
    _launch_key_gradients(problem, (problem.operands, softmax, incoming, deltas), key_gradient, value_gradient)
    return builder.finish()


def _result_like(problem: AttentionProblem, x: Strided) -> Strided:
    order = HEADS_INNER if x.strides[1] < x.strides[2] else None
    return problem.builder.result(x.shape, x.dtype, dense_strides(x.shape, order))


def _wanted(job: Job, index: int, shape: tuple[int, ...]) -> Wanted:
    argument = job.arguments[index]
    sizes = (1,) * (len(shape) - len(argument.shape)) + argument.shape
    return Wanted(1 + index, argument.dtype, tuple(axis for axis in range(-len(shape), 0) if sizes[axis] < shape[axis]))


def _derivative(program: Program, wanted: tuple[Wanted, ...]) -> Program:
    """Of the scores, the logits' gradient, and then the arguments."""
    gradient = len(program.inputs)
    return derive(program, wanted, (0,), ()).taking((0, gradient, *range(1, gradient)))


def _launch_key_gradients(problem: AttentionProblem, arguments: tuple[object, ...], *gradients: Strided) -> None:
    """Each query head of a group leaves its own share, so that few heads of keys still give many programs."""
    builder, group = problem.builder, problem.heads.group
    shares = [builder.workspace((group, 1, math.prod(x.shape)), torch.float32) if group > 1 else x for x in gradients]

    def by_member(share: Strided, like: Strided) -> View:
        laid_out = like._replace(slot=share.slot, dtype=share.dtype)
        return spanning_view(laid_out.inserted(2, group, math.prod(like.shape)))

    keys, values = map(by_member, shares, gradients)
    if problem.heads.key_tile + problem.heads.value_tile <= _MOST_SUMS:
        problem.launch(key_gradients, (*arguments, keys, values), "the keys' and values' gradients", walks_queries=True)
    else:
        problem.launch(key_gradients, (*arguments, keys, None), "the keys' gradient", walks_queries=True)
        problem.launch(key_gradients, (*arguments, None, values), "the values' gradient", walks_queries=True)
    for share, gradient in zip(shares, gradients, strict=True) if group > 1 else ():
        flat = gradient._replace(shape=share.shape[1:], strides=share.strides[1:])
        store = store_into([flat], identity(torch.float32, flat.dtype), flat.shape, ())
        launch_pointwise(builder, store, f"the sum of {group} query heads' shares", [share], _SUMS_TILING)

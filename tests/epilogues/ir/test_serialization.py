"""The string that an exported model stores: old ones keep their meaning, and damaged ones are refused."""

import ast
import random
import re
import zlib

import pytest
import torch

import triton_tiles as tt
import triton_tiles.ops
from tests.epilogues.vocabulary import random_epilogue
from triton_tiles.epilogues.codegen.source import triton_source
from triton_tiles.epilogues.ir.primitives import DTYPES, PRIMITIVES, REDUCTIONS, dtype_name
from triton_tiles.epilogues.ir.serialization import parse, serialize
from triton_tiles.epilogues.tracing.invocation import Input, Invocation
from triton_tiles.epilogues.tracing.tracer import trace

# y = relu(acc) * 0.5 + shift, returned with its row sums and acc > 0. Never edit this: models in the wild hold it.
VERSION_1 = (
    "epilogue v1 5ead229d; input float32; input float32; const float32 0.0; le bool 0 2; where float32 3 2 0; "
    "const float32 0.5; mul float32 4 5; add float32 6 1; gt bool 0 2; "
    "result default 7; result float32 7 sum drop -1; result bool 8"
)
VERSION_1_WORDS = (
    "abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_or bitwise_xor ceil cos cosh detach div eq erf "
    "erfc exp expm1 floor fmod ge gelu gelu_backward gt le log log1p lt maximum minimum mul ne pow quotient round "
    "rsqrt sigmoid sin sinh sqrt sub tan tanh trunc"
)
BODY = VERSION_1.partition("; ")[2]
A, B, SHIFT = torch.tensor([[1.0, 2], [3, -4]]), torch.tensor([[1.0, 0, -1], [2, 1, 0]]), torch.tensor([10.0, 20, 30])


def sealed(body, version=1):
    return f"epilogue v{version} {zlib.crc32(body.encode()):08x}; {body}"


def run(text):
    return torch.ops.triton_tiles.matmul(A, [B], [], text, [SHIFT], None, None, [], False, [])


def test_version_1_keeps_its_meaning():
    y, sums, positive = run(VERSION_1)
    assert y.tolist() == [[12.5, 21, 30], [10, 20, 30]]
    assert sums.tolist() == [63.5, 60]
    assert positive.tolist() == [[True, True, False], [False, False, False]]
    assert serialize(parse(VERSION_1)) == VERSION_1
    assert set(VERSION_1_WORDS.split()) <= PRIMITIVES.keys()


@pytest.mark.parametrize("seed", range(10))
def test_round_trip(seed):
    program = trace(Invocation(random_epilogue(seed, arguments=1), 1, [Input(torch.float32, (True, True))] * 2))
    assert parse(serialize(program)) == program


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an epilogue program"),
        (sealed(BODY, version=4), "format version 4"),
        (VERSION_1.replace("0.5", "0.6"), "checksum"),
        (sealed(BODY.replace("mul", "print")), "invalid statement: 'print"),
        (sealed(BODY.replace("0.5", "0.5+1")), "invalid statement"),
        (sealed(BODY.replace("mul float32 4 5", "mul float32 4 6")), "invalid statement"),
        (sealed(BODY.replace("mul float32 4 5", "mul float32 4 3")), "invalid statement"),
        (sealed(BODY.replace("const float32 0.5", "const float16 0.5")), "invalid statement"),
        (sealed("input float32"), "0 results"),
        (sealed("input float32" + "; exp float32 0" * 8193 + "; result default 0"), "8193 operations"),
        ("x" * 10**6, "1000000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_says_what_is_damaged(text, message):
    with pytest.raises(tt.EpilogueError, match=message):
        run(text)


@pytest.mark.parametrize(
    "body",
    [
        "input float32; result default 0",
        "input float32; input float32; input float32; result default 0",
        "input int32; input float32; result default 0",
        "input float32; input float32; result float32 0 sum drop -3",
    ],
)
def test_a_program_that_does_not_fit_its_call(body):
    with pytest.raises(ValueError, match="program"):
        run(sealed(body))


@pytest.mark.parametrize("grad", [False, True])
def test_a_stored_call_is_checked_like_any_other(grad):
    a = A.clone().requires_grad_(grad)
    with pytest.raises(ValueError, match=r"args\[0\] has shape \(2,\)"):
        torch.ops.triton_tiles.matmul(a, [B], [], VERSION_1, [SHIFT[:2]], None, None, [], False, [])
    with pytest.raises(TypeError, match="float16"):
        torch.ops.triton_tiles.linear(a, [A.half()], [], None, [], None, None, [], False, [])
    with pytest.raises(ValueError, match=r"args\[0\] has shape \(2, 2\)"):
        torch.ops.triton_tiles.addmm_out(A, A, B, 1, 1, B.clone())


WORDS = [
    *PRIMITIVES,
    *REDUCTIONS,
    *sorted(map(dtype_name, DTYPES)),
    "input",
    "result",
    "const",
    "cast",
    "where",
    "keep",
]
JUNK = [
    "",
    ";",
    "-1",
    "-2",
    "99",
    "1e999",
    "nan",
    "-0.0",
    "1_0",
    "٣",
    "9" * 5000,
    "x0",
    "print(1)",
    "\n",
    "#",
    "'",
    "\0",
]


def mutated(text, choose):
    words = re.split("([ ;])", text)
    for _ in range(choose.randint(1, 2)):
        at = choose.randrange(0, len(words), 2)
        alike = [word for word in words if word.isdigit() == words[at].isdigit()]
        words[at] = choose.choice(choose.choice([WORDS, JUNK, alike, [words[at][1:], words[at] + choose.choice(JUNK)]]))
    text = "".join(words)
    return text if choose.random() < 0.9 else text[: choose.randrange(len(text))]


def test_damage_is_noticed():
    choose = random.Random(0)
    for text in {mutated(VERSION_1, choose) for _ in range(2000)} - {VERSION_1}:
        with pytest.raises(tt.EpilogueError):
            parse(text)


def test_damage_with_a_right_checksum_is_refused_or_is_another_valid_program():
    choose, accepted = random.Random(1), {}
    for _ in range(5000):
        text = sealed(mutated(BODY, choose))
        try:
            accepted[parse(text)] = text
        except tt.EpilogueError:
            continue
    assert 20 < len(accepted) < 500

    for program in accepted:
        tree = ast.parse(triton_source(program))
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        strings = {node.value for node in ast.walk(tree) if isinstance(getattr(node, "value", None), str)}
        assert all(re.fullmatch(r"[xv]\d+|triton|tl|math|libdevice|constant|float", name) for name in names)
        assert strings <= {"inf", "-inf", "nan"}

    outcomes = []
    for text in list(accepted.values())[:60]:
        try:
            outcomes.append(len(run(text)) == text.count("result"))
        except ValueError as error:
            outcomes.append("program" in str(error))
    assert all(outcomes)

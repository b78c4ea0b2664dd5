"""Programs as the strings that custom ops carry, and so that exported models store. docs/epilogues.md has the format.

A string may come from anyone's model. Each word is looked up or converted to a number, and only what that gives can
reach generated source.
"""

import functools
import re
import zlib
from collections.abc import Iterator, Sequence

import torch

from .primitives import DTYPES, NARROW_FLOATS, PRIMITIVES, REDUCTIONS, WIDE_FLOATS, dtype_name
from .program import (
    BLOCK_OPERATIONS,
    BLOCK_REDUCTIONS,
    FIRST_EXTREMES,
    GROUP_REDUCTIONS,
    MAX_BLOCK,
    MAX_GROUP,
    NO_BLOCK,
    Builder,
    EpilogueError,
    Node,
    Output,
    Program,
)

VERSIONS = (1, 2, 3)
# Far above the limits on a user's function, to leave room for its first and second derivatives.
MAX_CHARACTERS, MAX_INPUTS, MAX_NODES, MAX_OUTPUTS, MAX_RANK = 262_144, 128, 8192, 64, 16
MAX_GATHERED = 2**20  # indices, in all of a program's gathers

_SINCE_VERSION_2 = {"index", "uniform", "ordinal", *FIRST_EXTREMES}
_SINCE_VERSION_3 = {"next_power_of_2", *BLOCK_OPERATIONS}
_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES}
_HEADER = re.compile(r"epilogue v([0-9]{1,6}) ([0-9a-f]{8}); (.*)", re.DOTALL)


def _checksum(body: str) -> str:
    return f"{zlib.crc32(body.encode(errors='replace')):08x}"


def version_of(program: Program) -> int:
    """The oldest format that can hold the program."""
    words = {node.op for node in program.nodes} | {output.reduction for output in program.outputs}
    if words & _SINCE_VERSION_3 or any(output.transposed for output in program.outputs):
        return 3
    return 2 if program.group or words & _SINCE_VERSION_2 else 1


def _runs(indices: Sequence[int]) -> Iterator[str]:
    """The indices as arithmetic progressions, each written START,STEP,COUNT."""
    start = 0
    while start < len(indices):
        end, step = start + 1, indices[start + 1] - indices[start] if start + 1 < len(indices) else 0
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        yield f"{indices[start]},{step},{end - start}"
        start = end


def _words(node: Node) -> list[object]:
    words: list[object] = [node.op, dtype_name(node.dtype), *([node.literal] if node.literal else node.operands)]
    parameters = _runs(node.parameters) if node.op == "gather" else node.parameters
    return [*words, ":", *parameters] if node.parameters else words


@functools.lru_cache(4096)
def serialize(program: Program) -> str:
    statements: list[list[object]] = [
        ["input", dtype_name(dtype), *program.input_widths[index : index + 1]]
        for index, dtype in enumerate(program.inputs)
    ]
    statements += map(_words, program.nodes)
    for output in program.outputs:
        statements.append(["result", dtype_name(output.dtype) if output.dtype else "default", output.value])
        if output.reduction:
            statements[-1] += [output.reduction, "keep" if output.keepdim else "drop", *output.axes]
        if output.block != NO_BLOCK:
            statements[-1] += ["block", *output.block]
        if output.transposed:
            statements[-1].append("transposed")
    body = "; ".join(" ".join(map(str, words)) for words in statements)
    return with_header(body, version_of(program))


def with_header(body: str, version: int) -> str:
    return f"epilogue v{version} {_checksum(body)}; {body}"


def read_header(text: str) -> tuple[int, str]:
    """The version and what follows the header, if that names a known version and the right checksum."""
    if len(text) > MAX_CHARACTERS:
        raise EpilogueError(f"the epilogue program has {len(text)} characters; the limit is {MAX_CHARACTERS}")
    if not (header := _HEADER.fullmatch(text)):
        raise EpilogueError(f"not an epilogue program: {text[:60]!r}")
    version, checksum, body = header.groups()
    if version not in map(str, VERSIONS):
        raise EpilogueError(f"the epilogue program has format version {version}; this triton_tiles reads 1 to 3")
    if checksum != _checksum(body):
        raise EpilogueError("the epilogue program is damaged: its checksum does not match")
    return int(version), body


@functools.lru_cache(4096)
def parse(text: str) -> Program:
    version, body = read_header(text)
    inputs: list[torch.dtype] = []
    nodes: list[Node] = []
    outputs: list[Output] = []
    types: list[torch.dtype] = []
    widths: list[int] = []
    grouped, gathered = body.partition("; ")[0].count(" ") == 2, 0
    for statement in body.split("; "):
        try:
            op, dtype, *words = statement.split(" ")
            if op == "result":
                outputs.append(_parse_output(dtype, words, types))
                _require(not grouped or -1 not in outputs[-1].axes or -2 in outputs[-1].axes)
                continue
            if op == "input":
                _require(len(words) == grouped and not nodes)
                inputs.append(_DTYPES[dtype])
                widths.append(int(words[0]) if grouped else 1)
            else:
                nodes.append(node := _parse_node(op, _DTYPES[dtype], words, types))
                _require((gathered := gathered + len(node.parameters)) <= MAX_GATHERED)
                _check_widths(node, widths, grouped)
                widths.append(node.width(widths))
            _require(1 <= widths[-1] <= MAX_GROUP)
            types.append(_DTYPES[dtype])
        except (KeyError, ValueError):
            raise EpilogueError(f"the epilogue program has an invalid statement: {statement[:60]!r}") from None

    for name, count, least, most in (
        ("inputs", len(inputs), 1, MAX_INPUTS),
        ("operations", len(nodes), 0, MAX_NODES),
        ("results", len(outputs), 1, MAX_OUTPUTS),
    ):
        if not least <= count <= most:
            raise EpilogueError(f"the epilogue program has {count} {name}; it needs {least} to {most}")
    program = Program(tuple(inputs), tuple(nodes), tuple(outputs), tuple(widths[: len(inputs)]) * grouped)
    _check_blocks(program)
    if version_of(program) > version:
        raise EpilogueError(f"the epilogue program has statements that format version {version} does not")
    return program


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _check_blocks(program: Program) -> None:
    shapes = [node.parameters for node in program.nodes if node.op in BLOCK_OPERATIONS]
    shapes += [output.block for output in program.outputs]
    if any(size not in (1, most) for shape in shapes for size, most in zip(shape, program.block, strict=True)):
        raise EpilogueError("the epilogue program has blocks of several heights, or of several widths")
    for output in program.outputs:
        if any(size > 1 and not program.is_uniform(output.value, axis) for axis, size in enumerate(output.block)):
            raise EpilogueError("the epilogue program stores a value once for each block, though it varies within one")
    read = [x for node in program.nodes if node.op != "block_input" for x in node.operands]
    read += [0, *(output.value for output in program.outputs)]
    if any(program.group or value in read or value >= len(program.inputs) for value in program.block_inputs):
        raise EpilogueError("the epilogue program reads by blocks what is no plain argument, or is also read otherwise")
    widths = {program.widths[value] for value in program.from_blocks}
    if program.block[1] > 1 and widths - {max(program.group, 1)}:
        raise EpilogueError("the epilogue program has blocks of columns in a value that does not fill its group")


def _parse_value(word: str, types: list[torch.dtype]) -> int:
    _require(0 <= int(word) < len(types))
    return int(word)


def _parse_node(op: str, dtype: torch.dtype, words: list[str], types: list[torch.dtype]) -> Node:
    if op == "const":
        (literal,) = words
        node, canonical = Node("const", dtype, literal=literal), Builder(())
        _require(node == canonical.node_of(canonical.const(node.number, dtype)))
        return node
    words, listed = (words[: (at := words.index(":"))], words[at + 1 :]) if ":" in words else (words, [])
    operands = tuple(_parse_value(word, types) for word in words)
    given = [types[operand] for operand in operands]
    parameters = _parse_runs(listed) if op == "gather" else tuple(map(int, listed))
    _require(bool(parameters) == (op in ("gather", "arange", "index", *GROUP_REDUCTIONS, *BLOCK_OPERATIONS)))
    if op == "gather":
        _require(set(given) == {dtype} and dtype not in NARROW_FLOATS)
    elif op in GROUP_REDUCTIONS:
        _require(given == [dtype] and dtype in (*WIDE_FLOATS, torch.int64) and len(parameters) == 1)
    elif op in BLOCK_REDUCTIONS:
        _require(given == [dtype] and dtype in (*WIDE_FLOATS, torch.int64) and is_block(parameters))
    elif op == "block_input":
        _require(given == [dtype] and is_block(parameters) and parameters[0] == 1)
    elif op == "next_power_of_2":
        _require(given == [dtype] and dtype == torch.float32)
    elif op == "arange":
        _require(not given and dtype == torch.int64 and len(parameters) == 1)
    elif op == "index":
        _require(not given and dtype in (torch.int32, torch.int64) and _are_axes(parameters))
    elif op == "uniform":
        _require(given == [torch.int64, torch.int64] and dtype == torch.float32)
    elif op == "ordinal":
        _require(given == [torch.float32] and dtype == torch.int32)
    elif op == "cast":
        _require(len(given) == 1)
    elif op == "where":
        _require(given == [torch.bool, dtype, dtype] and dtype not in NARROW_FLOATS)
    else:
        primitive = PRIMITIVES[op]
        _require(len(given) == primitive.arity and len(set(given)) == 1 and given[0] in primitive.domain)
        _require(dtype == (torch.bool if primitive.compares else given[0]))
    return Node(op, dtype, operands, parameters=parameters)


def _parse_runs(words: list[str]) -> tuple[int, ...]:
    runs = [tuple(map(int, word.split(","))) for word in words]
    _require(all(count > 0 for _, _, count in runs) and sum(count for _, _, count in runs) <= MAX_GROUP)
    return tuple(start + step * index for start, step, count in runs for index in range(count))


def is_block(shape: Sequence[int]) -> bool:
    """Whether reductions can run over blocks of this shape."""
    return len(shape) == 2 and max(shape) > 1 and all(0 < x <= MAX_BLOCK and x & (x - 1) == 0 for x in shape)


def _are_axes(axes: tuple[int, ...]) -> bool:
    return list(axes) == sorted(set(axes)) and all(-MAX_RANK <= axis < 0 for axis in axes)


def _check_widths(node: Node, widths: list[int], grouped: bool) -> None:
    given = [widths[operand] for operand in node.operands]
    _require(grouped or node.op not in ("gather", "arange"))
    if node.op == "gather":
        _require(min(node.parameters) >= 0 and max(node.parameters) < sum(given))
    elif node.op in GROUP_REDUCTIONS:
        _require(node.parameters[0] > 1 and given[0] % node.parameters[0] == 0)
    else:
        _require(len({*given, 1}) <= 2 and not (grouped and node.op == "index" and -1 in node.parameters))


def _parse_output(dtype: str, words: list[str], types: list[torch.dtype]) -> Output:
    value, *reduced = words
    output = Output(_parse_value(value, types), None if dtype == "default" else _DTYPES[dtype])
    if reduced[-1:] == ["transposed"]:
        output, reduced = output._replace(transposed=True), reduced[:-1]
    if reduced[:1] == ["block"]:
        rows, columns = map(int, reduced[1:])
        _require(is_block((rows, columns)))
        return output._replace(block=(rows, columns))
    if not reduced:
        return output
    _require(not output.transposed)
    reduction, keep, *listed = reduced
    axes = tuple(map(int, listed))
    _require(reduction in (*REDUCTIONS, *FIRST_EXTREMES) and output.dtype is not None and _are_axes(axes))
    exact = types[output.value] == torch.int64 and reduction not in ("mean", "logsumexp")
    _require(exact or types[output.value] in WIDE_FLOATS)
    return output._replace(reduction=reduction, axes=axes, keepdim={"keep": True, "drop": False}[keep])

"""An epilogue that is more than elementwise: a program for the op, and the shapes of its arguments and results."""

import functools
import json
import operator
from collections.abc import Iterable
from typing import NamedTuple

from .program import EpilogueError, Program
from .serialization import MAX_OUTPUTS, parse, read_header, serialize, version_of, with_header

ARGUMENTS = -1  # in place of a stage: the epilogue's arguments, without those that are None, and then the seed

_MARK = "stages "


class Slot(NamedTuple):
    """A tensor: the result of one `stage` at a `position`."""

    stage: int
    position: int


class Source(NamedTuple):
    """An input of a stage: the first `rank` axes of a tensor as they are, and the rest in the shape `columns`.

    Axes of size 1 are then inserted so that they lie at `new_axes`, in rising order.
    """

    slot: Slot
    rank: int
    columns: tuple[int, ...]
    new_axes: tuple[int, ...] = ()


class Stage(NamedTuple):
    """A program that reads the `sources`, and has the rows along the axes `spans`.

    The first stage runs in the op, and gets the accumulators ahead of its sources. The others run on their own.
    """

    program: Program
    sources: tuple[Source, ...] = ()
    spans: tuple[int, ...] = ()


class Staged(NamedTuple):
    """In the `shapes` of the results, -1 is what `reshape` takes it for, and `-2 - axis` is the op's size there."""

    stages: tuple[Stage, ...]
    results: tuple[Slot, ...]
    shapes: tuple[tuple[int, ...], ...]
    accumulators: int
    draws: bool  # whether it needs a seed


def first_program(epilogue: Program | Staged) -> Program:
    """The program that the op itself runs."""
    return epilogue if isinstance(epilogue, Program) else epilogue.stages[0].program


def serialize_epilogue(epilogue: Program | Staged) -> str:
    if isinstance(epilogue, Program):
        return serialize(epilogue)
    stages = [
        (program, [source if source.new_axes else source[:-1] for source in sources], spans)
        for program, sources, spans in epilogue.stages
    ]
    body = _MARK + json.dumps([stages, *epilogue[1:]], default=serialize, separators=(",", ":"))
    return with_header(body, max(2, *(version_of(stage.program) for stage in epilogue.stages)))


@functools.lru_cache(1024)
def parse_epilogue(text: str) -> Program | Staged:
    """What a public function's composite op carries. Each stage's op checks its own program against its tensors."""
    if not (body := read_header(text)[1]).startswith(_MARK):
        return parse(text)
    try:
        stages, results, shapes, accumulators, draws = json.loads(body.removeprefix(_MARK))
        stages = tuple(
            Stage(parse(program), tuple(_source(*source) for source in sources), _integers(spans))
            for program, sources, spans in stages
        )
        slots = tuple(Slot(*_integers(slot)) for slot in results)
        staged = Staged(stages, slots, tuple(map(_integers, shapes)), operator.index(accumulators), bool(draws))
    except (TypeError, ValueError, RecursionError) as error:
        raise EpilogueError(f"the epilogue's stages are invalid: {error}") from None
    if not _is_connected(staged):
        raise EpilogueError("the epilogue's stages are invalid: they do not fit together")
    return staged


def _integers(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, values))


def _source(slot: Iterable[int], rank: int, columns: Iterable[int], new_axes: Iterable[int] = ()) -> Source:
    return Source(Slot(*_integers(slot)), operator.index(rank), _integers(columns), _integers(new_axes))


def _is_connected(staged: Staged) -> bool:
    """Whether every stage has its inputs, from the arguments and from earlier stages."""
    stages = staged.stages
    if not (0 < len(stages) <= MAX_OUTPUTS and 0 < len(staged.results) == len(staged.shapes)):
        return False
    made: set[Slot] = set()
    for number, (program, sources, _) in enumerate(stages):
        if len(program.inputs) != len(sources) + (0 if number else staged.accumulators):
            return False
        if not all(x.slot in made or (x.slot.stage == ARGUMENTS and x.slot.position >= 0) for x in sources):
            return False
        made.update(Slot(number, position) for position in range(len(program.outputs)))
    return staged.accumulators > 0 and made.issuperset(staged.results)

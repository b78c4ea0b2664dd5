"""The programs of one epilogue, for each recent state of the Python values that it reads from outside."""

import itertools
from collections.abc import Callable
from typing import Any

from .captured import Guards
from .serialization import serialize
from .tracing import Input, trace

MAX_STATES, MAX_PROGRAMS = 8, 256

_numbers = itertools.count()


class State:
    """The programs that were traced while the same guards held. No two states have the same `number`."""

    def __init__(self, guards: Guards) -> None:
        self.guards, self.number = guards, next(_numbers)
        self.programs: dict[tuple[int, tuple[Input | None, ...]], str] = {}


class TraceCache:
    """It is given the function at each call and never holds it."""

    def __init__(self) -> None:
        self._states: tuple[State, ...] = ()  # the latest first; replaced whole, so threads need no lock

    def current(self, function: Callable[..., Any]) -> State:
        states = self._states
        for state in states:
            if state.guards.hold(function):
                if state is states[0]:
                    return state
                break
        else:
            state = State(Guards(function))
        self._states = (state, *(other for other in states if other is not state))[:MAX_STATES]
        return state

    def program(self, function: Callable[..., Any], accumulators: int, inputs: tuple[Input | None, ...]) -> str:
        state = self.current(function)
        if (program := state.programs.get((accumulators, inputs))) is None:
            program = serialize(trace(function, accumulators, inputs))
            if not state.guards.hold(function):  # it has effects of its own, such as counting its calls
                state.guards = Guards(function)
            if len(state.programs) >= MAX_PROGRAMS:
                state.programs.clear()
            state.programs[accumulators, inputs] = program
        return program

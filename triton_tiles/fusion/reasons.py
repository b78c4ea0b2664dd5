"""Words why a block is not fused: what its `forward` does, at which of the user's lines, and what to change."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType

MOVE_IT = "Move that to the block's caller, or the rest into child modules, which fuse on their own"
MAKE_A_STEP = "Move that into a function that takes tensors and returns a row for each token, which then runs as it is"

_TRACING = {f"{__package__}.tracing": "run", f"{__package__}.confirmation": "confirm"}  # where a `forward` is started
_NOT_THE_USERS = {"torch", __name__.partition(".")[0], *sys.stdlib_module_names}

Frames = Iterable[tuple[FrameType, int]]  # from the innermost, each with its line


def explained(reason: str, advice: str = MOVE_IT, frames: Frames | None = None) -> str:
    return worded(reason, users_line(frames), advice)


def worded(reason: str, line: str | None, advice: str) -> str:
    return f"{reason}, at {line}. {advice}" if line else f"{reason}. {advice}"


def users_line(frames: Frames | None = None) -> str | None:
    """The innermost line of the traced code that is not torch's, Python's or ours."""
    for frame, line in frames or traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if _TRACING.get(module) == frame.f_code.co_name:
            return None
        if module.partition(".")[0] not in _NOT_THE_USERS:
            return f"{frame.f_code.co_filename}:{line}"
    return None

"""Chooses the tiles of attention's kernels, from the card, the type and the sizes of a head."""

from typing import NamedTuple

from ...kernels.attention.parts import Heads
from ...runtime.device import Device

LARGEST_HEAD = 256
LARGEST_FP32_HEAD = 64  # with larger ones, computing the scores again costs more than torch's passes over them
_LEAST_TILE = 16


class Tiling(NamedTuple):
    """A program holds `own` tokens of one side, and walks along the other side's, `step` at a time."""

    own: int
    step: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


# For 16-bit operands, by the larger of a head's tiles. Timed on an H200, at short lengths and at long ones.
_TILINGS = {
    "attend": {64: Tiling(64, 64, 4, 3), 128: Tiling(64, 64, 4, 2), 256: Tiling(128, 32, 8, 3)},
    "query_gradients": {64: Tiling(64, 64, 4, 3), 128: Tiling(64, 64, 4, 2), 256: Tiling(128, 32, 8, 2)},
    "key_gradients": {64: Tiling(64, 64, 4, 3), 128: Tiling(64, 64, 4, 2), 256: Tiling(128, 32, 8, 2)},
}
_FP32_TILING = Tiling(64, 32, 4, 2)
_INTERPRETED_TILING = Tiling(32, 16, 4, 1)


def choose_tiling(kernel: str, device: Device, heads: Heads, itemsize: int, argument_bytes: int) -> Tiling:
    """`argument_bytes` are read for each score. The tiling shrinks until it fits in shared memory."""
    if device.interpreted:
        return _INTERPRETED_TILING
    size = max(heads.key_tile, heads.value_tile, 64)
    tiling = _TILINGS[kernel][size] if itemsize == 2 else _FP32_TILING
    walked = (heads.key_tile + heads.value_tile) * itemsize
    held = heads.key_tile * itemsize if kernel == "attend" else walked

    def shared_bytes(x: Tiling) -> int:
        return x.own * held + x.stages * x.step * (walked + x.own * argument_bytes) + x.own * x.step * itemsize

    while shared_bytes(tiling) > device.shared_bytes and tiling.own > _LEAST_TILE:
        tiling = _smaller(tiling)
    return tiling


def _smaller(tiling: Tiling) -> Tiling:
    if tiling.stages > 2:
        return tiling._replace(stages=2)
    if tiling.step > max(tiling.own // 4, _LEAST_TILE):
        return tiling._replace(step=tiling.step // 2)
    return tiling._replace(own=tiling.own // 2, warps=4, stages=1 if tiling.own // 2 == _LEAST_TILE else 2)

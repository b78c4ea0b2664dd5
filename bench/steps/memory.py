"""Lets many processes warm up on one GPU, whose memory would not hold all their steps at once."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock
from torch import nn

FREE_SHARE = 0.4  # of the card, before another step may start
STAGGER_SECONDS = 0.3  # for a step to take its memory before the next one looks
LONGEST_WAIT_SECONDS = 15
RETURN_SECONDS = 0.5


def wait_for_room(locks: Path) -> None:
    with FileLock(locks / "memory"):
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        while time.monotonic() < deadline:
            free, total = torch.cuda.mem_get_info()
            if free >= FREE_SHARE * total:
                break
            time.sleep(STAGGER_SECONDS)
        time.sleep(STAGGER_SECONDS)


@contextmanager
def returning_unused_memory() -> Iterator[None]:
    """torch's allocator would keep a step's memory from the other processes all through a compile."""
    finished = threading.Event()

    def keep_returning() -> None:
        while not finished.wait(RETURN_SECONDS):
            torch.cuda.empty_cache()

    thread = threading.Thread(target=keep_returning)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


class Parking:
    """Moves a model's parameters to the host and back. The tensors stay the same objects, for all that share them."""

    def __init__(self) -> None:
        self._parked: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def park(self, model: nn.Module) -> None:
        for parameter in model.parameters():
            if size := (storage := parameter.untyped_storage()).nbytes():
                self._parked.append((storage, torch.UntypedStorage(size).copy_(storage)))
                storage.resize_(0)

    def restore(self) -> None:
        while self._parked:
            storage, saved = self._parked[-1]
            storage.resize_(saved.nbytes())
            storage.copy_(saved)
            self._parked.pop()

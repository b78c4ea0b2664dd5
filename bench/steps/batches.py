"""The padded batches of a fine-tuning job, alike in every process."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import torch

from bench.steps.networks import IGNORED, Batch

LENGTH_SIGMA = 0.5  # of a length's logarithm
MASKED_EVERY = 7
MOST_ROUNDS = 15  # each holds lengths back from the job, which must be left some


@dataclass(frozen=True)
class Padding:
    """Sequences of log-normal lengths, padded on the right to the longest of their batch."""

    sequences: int
    median: int
    longest: int
    """Longer sequences are cut to this."""
    masked: bool = False
    """Whether only some tokens have a label, as for a masked language model."""

    def draw(self, generator: random.Random) -> list[int]:
        lengths = (generator.lognormvariate(math.log(self.median), LENGTH_SIGMA) for _ in range(self.sequences))
        return [min(max(round(length), 2), self.longest) for length in lengths]


class Schedule(NamedTuple):
    """For each batch, the lengths of its sequences."""

    job: list[list[int]]
    rounds: list[list[list[int]]]


def schedule(padding: Padding, job_steps: int, rounds: int, round_steps: int) -> Schedule:
    """Each timed batch has a padded length that no other has. In the job, lengths come again as they happen to."""
    generator = random.Random(0)
    timed: dict[int, list[int]] = {}
    while len(timed) < rounds * round_steps:
        lengths = padding.draw(generator)
        if min(lengths) < max(lengths):  # or transformers would drop the mask
            timed.setdefault(max(lengths), lengths)
    # Dealt by length, forth and back, so that all rounds have about as many tokens.
    dealt: list[list[list[int]]] = [[] for _ in range(rounds)]
    for index, length in enumerate(sorted(timed)):
        lap, place = divmod(index, rounds)
        dealt[-1 - place if lap % 2 else place].append(timed[length])
    for batches in dealt:
        generator.shuffle(batches)
    job: list[list[int]] = []
    while len(job) < job_steps:
        lengths = padding.draw(generator)
        repeats_last = bool(job) and max(lengths) == max(job[-1])
        if min(lengths) < max(lengths) and max(lengths) not in timed and not repeats_last:
            job.append(lengths)
    return Schedule(job, dealt)


def batch_of(lengths: list[int], vocabulary: int, masked: bool, device: str, generator: torch.Generator) -> Batch:
    """Tokens follow Zipf's law, which gives the model something to learn."""
    positions = torch.arange(max(lengths))
    is_token = positions < torch.tensor(lengths)[:, None]
    tokens = (vocabulary ** torch.rand(is_token.shape, generator=generator)).long().clamp(max=vocabulary - 1)
    has_label = is_token & (positions % MASKED_EVERY == 0) if masked else is_token
    is_shown = is_token & ~has_label if masked else is_token
    tensors = tokens.where(is_shown, 0), tokens.where(has_label, IGNORED), is_token.long()
    inputs, labels, mask = (tensor.to(device) for tensor in tensors)
    return Batch(inputs, labels, mask)

"""The loop of greedy decoding and sampling. It gives what transformers' `_sample` gives, and keeps the GPU busy.

    GPU    | step 1 ........ | choose 1 | step 2 ........ | choose 2 | step 3 ........ |
    host     queue choose 1, step 2       token 1 arrives: stream it, go on; queue choose 2, step 3

A step is queued before the host knows that it is wanted. Nothing else runs ahead: processors, criteria, streamers and
the random generator see what they would have seen.
"""

from typing import Any

import torch
from torch import Tensor

from ...ops.common.replay import preparing_all_lengths
from .obstacles import cache_keyword
from .step import DecodeStep
from .storage import CacheStorage


class Sequences:
    """The tokens so far, and how the next are chosen. `config` is the call's `GenerationConfig`."""

    def __init__(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        from transformers import EosTokenCriteria, MaxLengthCriteria

        self.ids, self._processors, self._streamer = input_ids, processors, streamer
        self._samples, returns_all = config.do_sample, config.return_dict_in_generate
        self.scores: Any = () if returns_all and config.output_scores else None
        self.logits: Any = () if returns_all and config.output_logits else None
        self._unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._padding = config._pad_token_tensor.to(input_ids.device) if pads else None

        # Between two steps the GPU waits for every small kernel, and the list would launch ten for these two kinds.
        self._limits = [each for each in criteria if type(each) is MaxLengthCriteria]
        self._ends = [each.eos_token_id.to(input_ids.device) for each in criteria if type(each) is EosTokenCriteria]
        self._criteria = type(criteria)(x for x in criteria if type(x) not in (MaxLengthCriteria, EosTokenCriteria))
        self.longest = min((each.max_length for each in self._limits), default=2**31)
        self._tokens_on_host: Tensor | None = None
        self._unfinished_on_host: Tensor | None = None
        self._arrival = torch.cuda.Event() if input_ids.is_cuda else None

    def extend(self, logits: Tensor, best: Tensor | None) -> Tensor:
        """Queue the choice of the next tokens, and return them. `best` is the logits' argmax, if that is known."""
        is_plain = not (self._processors or self._samples) and self.scores is None and self.logits is None
        tokens = best.to(self.ids.device) if is_plain and best is not None else self._choose(logits)
        if self._padding is not None:
            tokens = torch.where(self._unfinished, tokens, self._padding)
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=-1)
        self._note_finished(tokens)
        if self._ends or self._criteria:
            self._unfinished_on_host = self._sent_to_host(self._unfinished)
        if self._streamer is not None:
            self._tokens_on_host = self._sent_to_host(tokens)
        return tokens

    def _note_finished(self, tokens: Tensor) -> None:
        for limit in self._limits:
            limit(self.ids[:0], self.scores)  # on no rows: only for its warning past the model's positions
        for ends in self._ends:
            self._unfinished &= tokens != ends if ends.shape == (1,) else torch.isin(tokens, ends, invert=True)
        if self._criteria:
            self._unfinished &= ~self._criteria(self.ids, self.scores).bool()

    def _sent_to_host(self, x: Tensor) -> Tensor:
        on_host = x.to("cpu", non_blocking=True, copy=True)
        if self._arrival:
            self._arrival.record(torch.cuda.current_stream(x.device))
        return on_host

    def _choose(self, logits: Tensor) -> Tensor:
        logits = logits.to(self.ids.device, torch.float32, copy=True)
        scores = self._processors(self.ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        return torch.multinomial(scores.softmax(-1), num_samples=1).squeeze(1) if self._samples else scores.argmax(-1)

    @property
    def is_full(self) -> bool:
        return self.ids.shape[1] >= self.longest

    def goes_on(self) -> bool:
        """Wait for the latest tokens if anything on the host needs them, but not for the work queued after them."""
        tokens, unfinished = self._tokens_on_host, self._unfinished_on_host
        if self._arrival and not (tokens is None and unfinished is None):
            self._arrival.synchronize()
        if tokens is not None:
            self._streamer.put(tokens.clone())  # out of pinned memory, which it may keep
        return not self.is_full and (unfinished is None or bool(unfinished.any()))


def decode(model: Any, step: DecodeStep, sequences: Sequences, config: Any, arguments: dict[str, Any]) -> Any:
    """Run the prompt and then the steps, and return transformers' cache. `arguments` are those for the model."""
    positions = arguments["position_ids"][:, -1:] + 1
    # A step that is not wanted must not index past a table of positions.
    text_config = model.config.get_text_config(decoder=True)
    safe_steps = (getattr(text_config, "max_position_embeddings", None) or 2**31) - int(positions.max())

    with preparing_all_lengths():
        prompt = model._prefill(sequences.ids, config, arguments)
    cache, logits = prompt[cache_keyword(arguments)], prompt.logits[:, -1].clone()
    best = None
    del prompt
    step.positions.copy_(positions)
    most_steps = sequences.longest - sequences.ids.shape[1] - 1
    storage = CacheStorage(cache, step.cache, arguments.get("attention_mask"), max(most_steps, 1))

    def queue_step(tokens: Tensor) -> None:
        storage.make_room()
        step.tokens.copy_(tokens[:, None])
        step.run()

    try:
        while True:
            tokens = sequences.extend(logits, best)
            runs_ahead = safe_steps > 0 and not sequences.is_full
            if runs_ahead:
                queue_step(tokens)
            if not sequences.goes_on():
                return cache
            if not runs_ahead:
                queue_step(tokens)
            logits, best, safe_steps = step.logits, step.best, safe_steps - 1
            storage.length += 1
    finally:
        storage.give_back()

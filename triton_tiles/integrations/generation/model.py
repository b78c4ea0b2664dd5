"""The mixin that gives a language model of transformers our decoding loop, and the steps that each model keeps."""

import logging
import threading
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...nn.class_change import change_class
from ...nn.subclasses import Mixin, subclass_of
from .fingerprint import fingerprint
from .loop import Sequences, decode
from .obstacles import Obstacle, cache_keyword, check_call, check_loop, check_modules
from .step import DecodeStep

MOST_STEPS = 8  # for one model: batch sizes, and states such as adapters on and off

_log = logging.getLogger(__name__)
_capturing = threading.RLock()  # a capture changes the model's config for a while, and there is one stream for all


class _Known(NamedTuple):
    """A step, or why there can be none."""

    key: list[Any]
    step: DecodeStep | str


class _State:
    """One model's. A copy or a pickle of the model starts without any."""

    def __init__(self) -> None:
        self.reports = False
        self.idle: list[_Known] = []  # the latest first. A step that is in use is not here.
        self.was_changed_in_a_call = False
        self.latest: str | None = None

    def __reduce__(self) -> Any:
        return type(None), ()


def _state_of(model: nn.Module) -> _State:
    if vars(model).get("_generation") is None:
        vars(model)["_generation"] = _State()
    return vars(model)["_generation"]


def replay_generation(modules: Iterable[nn.Module], report: bool) -> None:
    """Switch it on for those that are decoders of transformers'. With `report`, their calls say how they ran."""
    for module in modules:
        kind: Any = type(module)
        if not (hasattr(kind, "_sample") and kind.__module__.startswith("transformers.")):
            continue
        if module.config.is_encoder_decoder:  # type: ignore[union-attr]
            continue
        if not isinstance(module, ReplayedGeneration):
            change_class(module, _with_mixin(kind))
        _state_of(module).reports = report


def _with_mixin(kind: Any) -> type:
    """Under any other mixin, which would wrap `forward` again for a class made from its own."""
    if "_original" in vars(kind):
        return subclass_of(kind.__bases__[0], _with_mixin(kind._original))
    return subclass_of(ReplayedGeneration, kind)


def latest_outcome(model: nn.Module) -> str | None:
    """How the model's latest call of `generate` ran."""
    return _state_of(model).latest


class ReplayedGeneration(Mixin):
    """`generate` looks up the method for each kind of decoding on the model's class."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "_original" in vars(cls):  # transformers reads a class's source file for what it supports
            cls.__module__, cls.__doc__ = cls._original.__module__, cls._original.__doc__
        super().__init_subclass__(**kwargs)

    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **arguments: Any,
    ) -> Any:
        from transformers.generation import GenerateDecoderOnlyOutput

        given = input_ids, logits_processor, stopping_criteria, generation_config
        callbacks = [*logits_processor, *stopping_criteria, *([] if streamer is None else [streamer])]
        calls_back = not all(type(each).__module__.startswith("transformers.") for each in callbacks)
        try:
            if synced_gpus:
                raise Obstacle("synced_gpus is set")
            if calls_back and _state_of(self).was_changed_in_a_call:
                raise Obstacle("a processor, a criterion or a streamer has changed the model in an earlier call")
            check_call(input_ids, generation_config, arguments)
            original = next(kind for kind in type(self).__mro__ if not issubclass(kind, Mixin))
            check_loop(self, original, generation_config.max_length)
            known = _take_step(self, len(input_ids), arguments)
        except Obstacle as obstacle:
            known = _Known([], str(obstacle))
        if isinstance(step := known.step, str):
            _note(self, f"not replayed, as {step}")
            return super()._sample(*given, synced_gpus=synced_gpus, streamer=streamer, **arguments)  # type: ignore[misc]

        _note(self, "replayed")
        sequences = Sequences(*given, streamer)
        try:
            with step.in_use():
                cache = decode(self, step, sequences, generation_config, arguments)
        finally:
            _keep(self, known)
        if calls_back:
            _warn_if_changed(self, known, len(input_ids))
        if streamer is not None:
            streamer.end()
        if not generation_config.return_dict_in_generate:
            return sequences.ids
        returned = {"scores": sequences.scores, "logits": sequences.logits, cache_keyword(arguments): cache}
        return GenerateDecoderOnlyOutput(sequences=sequences.ids, **returned)

    def _beam_search(self: Any, *args: Any, **kwargs: Any) -> Any:
        _note(self, "not replayed, as it is a beam search")
        return super()._beam_search(*args, **kwargs)  # type: ignore[misc]

    def _assisted_decoding(self: Any, *args: Any, **kwargs: Any) -> Any:
        _note(self, "not replayed, as it is assisted generation")
        return super()._assisted_decoding(*args, **kwargs)  # type: ignore[misc]


def _take_step(model: Any, batch: int, arguments: dict[str, Any]) -> _Known:
    """A step that nobody else is using, captured now if need be."""
    options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
    with _capturing:
        check_modules(model)
        idle, key = _state_of(model).idle, _key(model, batch)
        for index, known in enumerate(idle):
            if known.key == key:
                return known if isinstance(known.step, str) else idle.pop(index)
        try:
            step = DecodeStep(model, batch, cache_keyword(arguments), options)
            if _key(model, batch) != key:
                raise Obstacle("a step changes the model's state")
        except Obstacle as obstacle:
            return _keep(model, _Known(key, str(obstacle)))
        except Exception as error:  # if it is the model's own, transformers' loop will meet it too
            _log.debug("a step of decoding was not captured", exc_info=True)
            failure = _Known(key, f"capturing a step failed with {type(error).__name__}: {error}".partition("\n")[0])
            return failure if "out of memory" in str(error) else _keep(model, failure)
        return _Known(key, step)


def _key(model: Any, batch: int) -> list[Any]:
    with _capturing:
        return [batch, *fingerprint(model, model.device)]


def _warn_if_changed(model: nn.Module, known: _Known, batch: int) -> None:
    """To look at every token would take longer than a step."""
    if _key(model, batch) != known.key:
        _state_of(model).was_changed_in_a_call = True
        warnings.warn(
            f"{type(model).__name__} was changed during generate, and the steps that were replayed did not see that. "
            "Later calls with a processor, a criterion or a streamer of your own will not be replayed; "
            "pass disable_compile=True to have that from the start",
            stacklevel=2,
        )


def _keep(model: nn.Module, known: _Known) -> _Known:
    with _capturing:  # which the end of a graph would also disturb
        state = _state_of(model)
        state.idle = [known, *state.idle[: MOST_STEPS - 1]]
    return known


def _note(model: nn.Module, outcome: str) -> None:
    state = _state_of(model)
    if state.reports and outcome != state.latest:
        print(f"{type(model).__name__}.generate: {outcome}.")
    state.latest = outcome

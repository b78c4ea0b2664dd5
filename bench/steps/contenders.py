"""One contender's step on one model."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import triton_tiles as tt
from bench.inductor import compile_model
from bench.steps import networks
from bench.steps.cases import (
    DECODING,
    OURS_COMPILED,
    OURS_FP8,
    OURS_LOGITS,
    PREFILL,
    TORCHAO_RECIPES,
    UNDER_COMPILE,
    StepCase,
)
from bench.steps.networks import Batch, Network, Workload
from bench.steps.plain_gpt import PlainGPT
from bench.suite import BASELINE, OURS

PROMPT_TOKENS, DECODED_TOKENS = 512, 16
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ENDS = ("embeddings", "norm", "ln_f", "layer_norm", "final_layer_norm", "merger")

Loss = Callable[[Batch], Tensor]


def build(network: Network, device: str, tiny: bool, liger: bool = False) -> Workload:
    """The same weights and batch in every process. Liger's patches stay in this one for good."""
    torch.manual_seed(0)
    with torch.device(device):
        workload = network.build(tiny)
    if liger:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance  # as transformers' Trainer does

        _apply_liger_kernel_to_instance(workload.model)
    if network.checkpointed:
        checkpointed: Any = workload.model
        checkpointed.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model = networks.with_lora(workload.model) if network.adapted else workload.model
    if network.quantize:  # here, so that the 16-bit weights are gone before a step's memory is measured
        tt.nn.convert(model, quantize=network.quantize)
    return workload._replace(model=model)


def dequantized(network: Network, workload: Workload, tiny: bool) -> Workload:
    """An unconverted model in 16 bits, with the values of the workload's quantised one."""
    model = build(replace(network, quantize=None), workload.batch.inputs.device.type, tiny).model
    weights = {f"{name}.weight": layer.weight.dequantize() for name, layer in _quantized_layers(workload.model).items()}
    model.load_state_dict(dict(workload.model.named_parameters()) | weights, strict=False)
    return workload._replace(model=model)


def _quantized_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if "weight_packed" in layer._parameters}


def twin(model: nn.Module) -> nn.Module:
    """A copy on the same parameters."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in model.parameters()})


class Step:
    """A case's work on `model`, which has the parameters of the workload's own."""

    def __init__(
        self, case: StepCase, workload: Workload, model: Any, autocast: bool, loss: Loss | None = None
    ) -> None:
        self.model, self._case = model, case
        self._loss = loss or partial(_loss, model)
        inputs = workload.batch.inputs
        self._autocast = partial(torch.autocast, inputs.device.type, torch.bfloat16, autocast)
        if case.mode == DECODING:
            with torch.no_grad():
                self._cache = workload.model(inputs[:1, :PROMPT_TOKENS], use_cache=True).past_key_values

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the loss and leaves its gradients, or returns the logits that choose the next tokens."""
        if self._case.has_gradients:
            with self._autocast(), nullcontext() if self._case.network.cudnn_attention else sdpa_kernel(_NOT_CUDNN):
                loss = self._loss(batch)
            loss.backward()
            return loss.detach()
        with torch.no_grad():
            if self._case.mode == PREFILL:
                return self.model(batch.inputs, use_cache=True, logits_to_keep=1).logits
            cache = copy.deepcopy(self._cache)
            tokens = batch.inputs[1:2, :DECODED_TOKENS].split(1, dim=1)
            return torch.cat([self.model(token, past_key_values=cache, use_cache=True).logits for token in tokens])


def step_of(contender: str, case: StepCase, workload: Workload, model: nn.Module) -> Step:
    """Converts or compiles `model`, a twin of the workload's, in place."""
    model.train(case.has_gradients)
    if contender == BASELINE:
        contender = case.contenders[0]
    fuse_loss = case.network.is_language_model and case.has_gradients
    if contender == OURS:
        tt.nn.convert(model, fuse_loss=fuse_loss)
    elif contender == OURS_FP8:
        tt.nn.convert(model, fuse_loss=fuse_loss, precision="fp8")
    elif contender in TORCHAO_RECIPES:
        _swap_for_torchao(model, TORCHAO_RECIPES[contender])
    elif contender in (OURS_LOGITS, OURS_COMPILED):
        tt.nn.convert(model)
    loss = None
    if contender in UNDER_COMPILE:
        length = workload.batch.inputs.shape[1] if case.padding else None
        loss = (
            _compile_by_layer(model, length) if _is_from_transformers(model) else compile_model(partial(_loss, model))
        )
    return Step(case, workload, model, case.network.autocast, loss)


def _swap_for_torchao(model: nn.Module, recipe: str) -> None:
    """Every linear layer but the head and the adapters. Experts are no linear layers, and stay in bf16."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(recipe)
    convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: "lm_head" not in name and "lora_" not in name
    )


def _is_from_transformers(model: nn.Module) -> bool:
    return hasattr(model, "main_input_name")


def _arguments(model: Any, batch: Batch) -> dict[str, Any]:
    """Of a model of transformers, but for the labels."""
    given = {model.main_input_name: batch.inputs, "attention_mask": batch.attention_mask}
    return {**given, **batch.others, "use_cache": False}


def _loss(model: Any, batch: Batch) -> Tensor:
    if _is_from_transformers(model):
        return model(**_arguments(model, batch), labels=batch.labels).loss
    if isinstance(model, PlainGPT):
        return model(batch.inputs, batch.labels)
    if batch.labels.is_floating_point():  # a diffusion model's targets
        return F.mse_loss(model(batch.inputs, **batch.others).sample.float(), batch.labels)
    return F.cross_entropy(model(batch.inputs).float(), batch.labels)


def _compile_by_layer(model: Any, length: int | None) -> Loss:
    """Compile each layer and the norms after them in place, and return a loss that has the head in its graph.

    Compiled whole, a model of transformers builds an attention mask and loses flash attention.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    for module in _compiled_parts(model.base_model):
        module.forward = compile_model(module.forward, length)
    head = model.cls if hasattr(model, "cls") else model.get_output_embeddings()
    is_shifted = model.can_generate() and not model.config.is_encoder_decoder

    def head_and_loss(hidden: Tensor, labels: Tensor) -> Tensor:
        logits = logits_of(hidden)
        if is_shifted:
            return loss_function(logits, labels, logits.shape[-1])
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    logits_of, loss_function, compiled = head.forward, model.loss_function, compile_model(head_and_loss, length)
    head.forward = lambda hidden: hidden  # so the model's logits are the head's input
    return lambda batch: compiled(model(**_arguments(model, batch)).logits, batch.labels)


def _compiled_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The layers of every stack, and what begins and ends one."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield from child
        elif name in _ENDS:
            yield child
        else:
            yield from _compiled_parts(child)

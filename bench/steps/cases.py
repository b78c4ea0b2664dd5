"""A case of whole models: which contenders run which work on which model."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from bench.steps.batches import Padding
from bench.steps.networks import Network

TRAINING, BOTH_PASSES, PREFILL, DECODING = "training", "both passes", "prefill", "decoding"
OURS_LOGITS, OURS_COMPILED, OURS_FP8 = "ours-logits", "ours-compiled", "ours-fp8"
EAGER, COMPILED, LIGER = "eager", "compiled", "liger"
TORCHAO_RECIPES = {"torchao-tensorwise": "tensorwise", "torchao-rowwise": "rowwise"}
PEERS = (EAGER, COMPILED, LIGER, *TORCHAO_RECIPES)
UNDER_COMPILE = (COMPILED, OURS_COMPILED, *TORCHAO_RECIPES)
LIBRARIES = {LIGER: "liger_kernel", **dict.fromkeys(TORCHAO_RECIPES, "torchao")}
"""What these contenders import. Without it they are left out."""


@dataclass(frozen=True)
class StepCase:
    network: Network
    mode: str
    contenders: tuple[str, ...]
    """Ratios are to the first."""
    group: str = ""
    padding: Padding | None = None
    """With it, the case is a fine-tuning job. Without, every step gets the network's one batch."""

    @property
    def name(self) -> str:
        return self.network.name if self.padding else f"{self.network.name}, {self.mode}"

    @property
    def has_gradients(self) -> bool:
        return self.mode in (TRAINING, BOTH_PASSES)

    def contender_names(self) -> Collection[str]:
        return self.contenders

    def against(self, names: Collection[str]) -> "StepCase":
        """The case with no other contenders than the first and these."""
        ours, *others = self.contenders
        return replace(self, contenders=(ours, *(name for name in others if name in names)))

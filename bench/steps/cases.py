"""Which contenders run which work on which model."""

from dataclasses import dataclass

from bench.steps.networks import DECODERS, LORA, LORA_ON_INT4, MIXTURES, NETWORKS, Network

TRAINING, PREFILL, DECODING = "training", "prefill", "decoding"
OURS, OURS_LOGITS, COMPILED, EAGER, LIGER = "ours", "ours-logits", "compiled", "eager", "liger"
PEERS = (EAGER, COMPILED, LIGER)
# The contenders that share a process and its parameters. The first of them finds the caches empty.
PROCESSES = ((OURS, OURS_LOGITS), (COMPILED, EAGER), (LIGER,))
CONTENDERS = (OURS, OURS_LOGITS, *PEERS)


@dataclass(frozen=True)
class Case:
    network: Network
    mode: str

    @property
    def name(self) -> str:
        return f"{self.network.name}, {self.mode}"

    @property
    def group(self) -> str:
        return self.network.group if self.mode == TRAINING else self.mode

    @property
    def can_fuse_loss(self) -> bool:
        return self.network.is_language_model and self.mode == TRAINING

    @property
    def contenders(self) -> list[str]:
        if self.network.quantize:
            return [OURS]
        takes_part = {
            OURS_LOGITS: self.can_fuse_loss,
            COMPILED: self.mode != DECODING,  # every token changes the cache's shape
            LIGER: self.network.group == DECODERS,
        }
        return [name for name in CONTENDERS if takes_part.get(name, True)]


def _modes(network: Network) -> tuple[str, ...]:
    return (TRAINING, PREFILL, DECODING) if network.group == DECODERS and not network.adapted else (TRAINING,)


CASES = {case.name: case for case in (Case(network, mode) for network in NETWORKS for mode in _modes(network))}

# What `--part` runs in place of the dense models: each case's contenders.
PARTS = {
    "experts": {name: case.contenders for name, case in CASES.items() if case.group == MIXTURES},
    "int4": {Case(network, TRAINING).name: [OURS] for network in (LORA, LORA_ON_INT4)},
}


def entries_of(part: str | None) -> dict[str, list[str]]:
    """Each case's contenders."""
    dense = [case for case in CASES.values() if case.group != MIXTURES and not case.network.quantize]
    return PARTS[part] if part else {case.name: case.contenders for case in dense}

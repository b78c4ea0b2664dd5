"""Which configurations of a product to time."""

from typing import Any

from bench.cost_model.products import Product
from triton_tiles.plans.product.sm90.candidates import hopper_configs
from triton_tiles.plans.product.sm90.config import HopperConfig


def worth_timing(product: Product, count: int) -> list[HopperConfig]:
    """The likeliest, the default first. They are dealt out by kind, so that a poor estimate keeps no kind untimed."""
    kinds: dict[Any, list[HopperConfig]] = {}
    for config in hopper_configs(product.device, product.problem):
        kinds.setdefault((config.swapped, config.rows, config.consumers, config.stream_k), []).append(config)
    places = {config: place for kind in kinds.values() for place, config in enumerate(kind)}
    return sorted(places, key=places.__getitem__)[:count]

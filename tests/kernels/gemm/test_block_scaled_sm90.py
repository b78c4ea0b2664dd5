"""The Hopper kernel's parts for block fp8, in each tile, on values whose products are exact."""

import pytest
import torch

from tests.kernels.gemm.test_quantized_sm90 import running
from tests.ops.product import test_block_scaled as products
from triton_tiles.plans.product.sm90.config import HopperConfig

pytestmark = pytest.mark.hopper

WIDE = HopperConfig(128, 256)
CONFIGS = [WIDE, WIDE._replace(stream_k=True), HopperConfig(128, 128), HopperConfig(64, 128, splits=2)]


def one_term(config, b_rows, mnk=(200, 392, 656)):
    with running("blockscaled", config):
        products.test_one_term(mnk, (1, 128), (b_rows, 128), torch.float32)


def adapters(config):
    with running("chained_blockscaled", config):
        products.test_an_inputs_gradient_with_two_adapters()


def groups_of_tokens():
    with running("raggedk_blockscaled"):
        products.test_groups_of_tokens_along_k(128, 128)


@pytest.mark.parametrize("b_rows", [128, 1], ids=["a scale for each block", "a scale for each column"])
@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.name)
def test_each_tile(config, b_rows):
    one_term(config, b_rows)


@pytest.mark.parametrize("b_rows", [128, 1])
def test_several_tiles_for_each_program(b_rows):
    one_term(WIDE, b_rows, (4000, 3208, 656))


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.name)
def test_adapters_join_the_main_loop(config):
    adapters(config)


def test_a_wide_pair_with_an_adapter():
    with running("128x128x128_cooperative_promoted_chained", WIDE):
        products.test_a_pair_with_an_adapter_on_its_second_weight(torch.float16)


def test_groups_of_rows():
    with running("raggedm_blockscaled"):
        products.test_groups_of_rows()


def test_groups_of_tokens():
    groups_of_tokens()

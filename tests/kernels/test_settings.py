"""The fragment kernel's launch settings, for cards that are not here."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp4kit.dispatch import self_check
from fp4kit.dispatch.platforms import FRAGMENT_ARCHITECTURES
from fp4kit.formats import FORMATS, NVFP4
from fp4kit.kernels.fragment import settings
from fp4kit.kernels.fragment.tile import MAX_SPLITS
from tests.kernels.compiler import CARDS

each_card = pytest.mark.parametrize(
    "card", [CARDS[name] for name in FRAGMENT_ARCHITECTURES], ids=lambda card: card.name
)
sizes = st.integers(0, 24).flatmap(lambda power: st.integers(1 << power, 2 << power))


@each_card
@given(m=sizes, n=sizes, blocks=sizes)
def test_any_shape_gets_legal_settings(card, format, m, n, blocks):
    format = FORMATS[format]
    k = blocks * format.block_size
    choice = settings.choose(m, n, k, format, card)
    assert choice.tile in settings.tiles_for(card)
    assert max(choice.shared_memory, choice.tile.shared_memory(format)) <= card.shared_memory
    assert 1 <= choice.splits <= min(MAX_SPLITS, -(-k // 64))
    assert choice.splits == 1 or (
        choice.tile.may_split and choice.splits * m * n * 4 <= 4 * card.multiprocessors * 256 * 128 * 4
    )


@each_card
@pytest.mark.parametrize(("n", "k"), [(576, 1536), (4096, 4096), (4096, 14336), (28672, 4096)])
def test_every_batch_size_of_a_weight_takes_at_most_ten_compiles(card, n, k):
    choices = [settings.choose(m, n, k, NVFP4, card) for m in range(1, 4097)]
    assert len({choice.tile for choice in choices}) + any(choice.splits > 1 for choice in choices) <= 10


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 4096, 4096), (16, 2048, 8192), (64, 4096, 4096), (256, 1024, 14336)]
)
def test_a_small_product_is_spread_over_the_card(m, n, k):
    card = CARDS["sm_90"]
    choice = settings.choose(m, n, k, NVFP4, card)
    assert choice.tile.blocks(m, n) * choice.splits > 0.7 * card.multiprocessors


@pytest.mark.parametrize(("m", "n", "k"), [(1, 4096, 4096), (64, 28672, 4096), (16, 8192, 28672)])
def test_a_multiprocessor_has_room_for_its_share_of_blocks_and_no_more(m, n, k):
    card = CARDS["sm_90"]
    choice = settings.choose(m, n, k, NVFP4, card)
    share = -(-choice.tile.blocks(m, n) * choice.splits // card.multiprocessors)
    assert 228 * 1024 // (choice.shared_memory + 1024) == share


@each_card
def test_the_self_check_meets_both_ways_of_splitting_k(card):
    choices = [
        settings.choose(m, self_check.N, self_check.K, format, card)
        for format, products in self_check.PRODUCTS.items()
        for m, _ in products
    ]
    assert any(choice.tile.slices > 1 for choice in choices)
    assert any(choice.splits > 1 for choice in choices)

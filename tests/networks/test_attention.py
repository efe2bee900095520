import math

import pytest
import torch

from monai_convformer.networks.attention import DeformableSelfAttention, initial_offsets
from monai_convformer.networks.position import sinusoid
from monai_convformer.networks.tokens import to_map, to_tokens, voxel_indices

CPU = torch.device("cpu")
SHAPES = [[8, 12, 20], [4, 6, 10]]


def probe(level, offset):
    """Attention that returns the value found `offset` voxels from each query, on one level."""
    attention = DeformableSelfAttention(3, 3, 1, len(SHAPES), 1, "auto").requires_grad_(False)
    for linear in (attention.value, attention.output):
        linear.weight.copy_(torch.eye(3))
        linear.bias.zero_()
    attention.offsets.bias.copy_(torch.as_tensor(offset).repeat(len(SHAPES)))
    attention.weights.bias[level] = 100
    ramps = torch.cat([voxel_indices(shape, CPU) for shape in SHAPES])[None]
    found = attention(ramps, torch.zeros(()), SHAPES).split([math.prod(shape) for shape in SHAPES], dim=1)
    return to_map(found[level], SHAPES[level])[0], to_map(voxel_indices(SHAPES[level], CPU)[None], SHAPES[level])[0]


@pytest.mark.parametrize("level", [0, 1])
def test_zero_offsets_read_the_querys_own_voxel(level):
    found, ramp = probe(level, [0.0, 0.0, 0.0])
    assert torch.allclose(found, ramp, atol=1e-4)


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_unit_offset_moves_one_voxel_along_its_axis(level, axis):
    step = torch.eye(3)[axis]
    found, ramp = probe(level, step)
    assert torch.allclose((found - ramp)[:, :-1, :-1, :-1], step.view(3, 1, 1, 1), atol=1e-4)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("heads", [2, 4, 6, 8])
def test_initial_offsets_are_balanced_and_span_every_axis(dims, heads):
    offsets = initial_offsets(dims, heads, 4).flatten(0, 1)
    assert not offsets.sum(dim=0).any()
    assert torch.linalg.matrix_rank(offsets) == dims
    assert len(offsets.unique(dim=0)) == len(offsets)


def test_locations_stay_float32_under_autocast():
    attention = DeformableSelfAttention(2, 8, 2, 1, 4, "auto")
    query = torch.randn(1, 3 * 128, 8)
    with torch.autocast("cpu", torch.bfloat16):
        locations, _ = attention.sampling(query, [[3, 128]])
    assert locations.dtype == torch.float32
    assert torch.allclose(locations, attention.sampling(query, [[3, 128]])[0], atol=1e-6)


def test_sine_and_cosine_share_a_frequency():
    table = sinusoid([5, 6, 7], 26, CPU)
    assert torch.allclose(table[:, :24].view(-1, 12, 2).square().sum(dim=-1), torch.ones(()))
    assert not table[:, 24:].any()


def test_sinusoid_follows_equations_3_and_4():
    table = sinusoid([5, 7], 16, CPU).view(5, 7, 16)
    assert table[3, 6, 2].item() == pytest.approx(math.sin(3 / 10000 ** (2 / 8)))
    assert table[3, 6, 8 + 5].item() == pytest.approx(math.cos(6 / 10000 ** (4 / 8)))


def test_tokens_of_a_channels_last_map_share_its_memory():
    feature_map = torch.randn(2, 4, 3, 5).to(memory_format=torch.channels_last)
    assert to_tokens(feature_map).data_ptr() == feature_map.data_ptr()
    assert torch.equal(to_map(to_tokens(feature_map), [3, 5]), feature_map)


@pytest.mark.parametrize("side", [4, 32])
def test_far_attention_starts_spread_over_a_map_of_any_size_and_stays_inside_it(side):
    torch.manual_seed(0)
    attention, shapes = DeformableSelfAttention(2, 16, 4, 1, 4, "auto", far=True), [[side, side]]
    query = torch.randn(2, side * side, 16)
    locations, _ = attention.sampling(query, shapes)
    middle = locations[0, side * side // 2 + side // 2].flatten(0, -2)
    assert (middle.amax(0) - middle.amin(0)).min() > 0.6

    torch.nn.init.normal_(attention.offsets.weight, std=0.3)
    locations, _ = attention.sampling(query, shapes)
    assert locations.min() >= 0 and locations.max() <= 1
    assert torch.allclose(attention.sampling(query + 5, shapes)[0], locations, atol=1e-4)

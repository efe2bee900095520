import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer import ConvFormer
from monai_convformer.networks.pretrained import colour_mix
from monai_convformer.networks.vit import attend
from monai_convformer.training import make_optimizer

SHAPE = {"width": 16, "heads": 2, "hidden": 32, "patch": 4, "grid": 5, "extra_tokens": 1}
USE = {"taps": [2, 3], "frozen": 1, "stride": 6}


def network(channels=1, checkpointing=False, **changes):
    torch.manual_seed(0)
    encoder = SHAPE | USE | changes
    return ConvFormer(2, channels, 2, "tiny", backend="reference", checkpointing=checkpointing, pretrained=encoder)


@given(st.integers(1, 5), st.integers(1, 37), st.integers(1, 37), st.integers(1, 14))
def test_any_channels_and_size_give_logits_of_that_size(channels, height, width, stride):
    with torch.no_grad():
        logits = network(channels, stride=stride, standardise=True).eval()(torch.zeros(1, channels, height, width))
    assert logits.shape == (1, 2, height, width)
    assert logits.isfinite().all()


def test_grey_is_repeated_colours_stay_and_no_channel_is_lost():
    assert colour_mix(1).tolist() == [[1], [1], [1]]
    assert torch.equal(colour_mix(3), torch.eye(3))
    for channels in (2, 4, 7):
        assert colour_mix(channels).any(0).all()
        torch.testing.assert_close(colour_mix(channels).sum(1), torch.ones(3))


def test_a_standardised_patch_looks_the_same_in_any_units():
    encoder, image = network(standardise=True).pretrained, torch.randn(2, 1, 24, 24)
    torch.testing.assert_close(encoder(900 + 300 * image), encoder(image), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("optimizer", "checkpointing"), [("muon", False), ("adamw", True)])
def test_frozen_layers_stay_and_the_others_move_at_their_own_rate(optimizer, checkpointing):
    net = network(checkpointing=checkpointing)
    before = {name: weight.clone() for name, weight in net.named_parameters()}
    with torch.autocast("cpu", torch.bfloat16):
        logits = net(torch.randn(2, 1, 32, 32))
    logits.float().square().mean().backward()
    make_optimizer(net, optimizer, 1e-2, 0.2, pretrained_rate=1e-4).step()

    def moved(prefix):
        return max((w - before[name]).abs().max().item() for name, w in net.named_parameters() if prefix in name)

    assert moved("backbone.embedding") == moved("backbone.positions") == moved("backbone.layers.0") == 0
    assert [moved(f"backbone.layers.{index}") for index in (1, 2)] == pytest.approx([1e-4] * 2, rel=0.01)
    assert min(moved(f"joins.{index}") for index in range(3)) > 1e-3


def test_attention_is_the_same_in_bfloat16():
    parts = torch.randn(3, 2, 2, 9, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    torch.testing.assert_close(attend(*parts).float(), attend(*parts.float()), atol=0.03, rtol=0)


def test_it_compiles_without_a_graph_break():
    encoder, image = network(standardise=True).pretrained, torch.randn(2, 1, 24, 30)
    torch.testing.assert_close(torch.compile(encoder, fullgraph=True, backend="eager")(image), encoder(image))


def test_it_is_for_2d():
    with pytest.raises(ValueError, match="spatial_dims 2"):
        ConvFormer(3, 1, 2, "tiny", pretrained=SHAPE | USE)

import copy
import pickle
from dataclasses import asdict

import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.bundle import ConfigParser

from monai_convformer import ConvFormer
from monai_convformer.networks import PRESETS, VARIANTS
from monai_convformer.networks.blocks import DepthwiseConv
from monai_convformer.networks.detrans import ConvFeedForward, EnhancedDeTrans
from monai_convformer.networks.position import ConvPosition


def tiny(dims, **kwargs):
    torch.manual_seed(0)
    return ConvFormer(dims, 2, 3, "tiny", **kwargs)


def shaken(network):
    """Away from the initial zeros and identities, behind which mistakes hide."""
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return network


def gradients(network, image):
    network.zero_grad()
    network(image).square().mean().backward()
    return torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None])


def test_paper_preset_has_the_papers_size():
    with torch.device("meta"):
        assert 58e6 <= sum(p.numel() for p in ConvFormer(3, 1, 8, "paper").parameters()) <= 64e6


def test_short_target_resolves_in_a_monai_config():
    definition = {"_target_": "ConvFormer", "spatial_dims": 2, "in_channels": 1, "out_channels": 2, "preset": "tiny"}
    parser = ConfigParser({"imports": ["$import monai_convformer"], "network": definition})
    assert isinstance(parser.get_parsed_content("network"), ConvFormer)


@given(st.lists(st.integers(1, 37), min_size=2, max_size=3), st.data())
def test_any_size_and_strides_give_logits_of_that_size(shape, data):
    def per_stage(*values):
        return data.draw(st.lists(st.tuples(*[st.sampled_from(values)] * len(shape)), min_size=4, max_size=4))

    network = tiny(len(shape), strides=[*per_stage(1, 2)[:3], 2], kernels=per_stage(1, 3)).eval()
    with torch.no_grad():
        logits = network(torch.randn(1, 2, *shape))
    assert logits.shape == (1, 3, *shape)
    assert logits.isfinite().all()


def test_thick_axis_is_neither_halved_nor_mixed():
    stem = tiny(3, strides=[(1, 2, 2)] * 4, kernels=[(1, 3, 3)] * 4).eval().conv_stem
    image = torch.randn(1, 2, 5, 8, 8)
    assert torch.allclose(stem(image)[:, :, 2:3], stem(image[:, :, 2:3]), atol=1e-6)


@pytest.mark.parametrize(
    ("variant", "transformers", "conv_ffm", "epe"),
    [
        ("no_detrans", 0, False, False),
        ("plain_detrans", 3, False, False),
        ("no_additional_encoder", 3, True, False),
        ("no_epe", 4, True, False),
        ("full", 4, True, True),
        ("no_residuals", 4, True, True),
    ],
)
def test_variants_have_the_parts_that_table_4_ticks(variant, transformers, conv_ffm, epe):
    modules = list(tiny(2, variant=variant, architecture={"first_attended": 0}).modules())
    assert sum(isinstance(m, EnhancedDeTrans) for m in modules) == transformers
    assert any(isinstance(m, ConvFeedForward) and m.conv is not None for m in modules) == conv_ffm
    assert any(isinstance(m, ConvPosition) for m in modules) == epe


def test_a_whole_architecture_takes_nothing_from_the_preset():
    stored = {key: value for key, value in asdict(PRESETS["tiny"]).items() if key not in ("first_attended", "far")}
    for architecture, far in ((stored, False), ({"points": 2}, True)):
        finest, *_, coarsest = tiny(2, architecture=architecture).hybrid_stems
        assert (finest.detrans is None) == (coarsest.detrans.layers[0].attention.step > 0) == far


def test_hybrid_stem_adds_local_to_global_unless_residuals_are_off():
    x = torch.randn(1, 16, 8, 8)
    for variant in ("full", "no_residuals"):
        stem = tiny(2, variant=variant, architecture={"first_attended": 0}).eval().hybrid_stems[0]
        down = stem.down(x)
        local = stem.convs.convs[0](down) + down * (variant == "full")
        context = stem.detrans(local.flatten(2).mT, [[4, 4]]).mT.view_as(local)
        assert torch.allclose(stem(x), context + local * (variant == "full"), atol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_weight_gets_a_gradient(variant):
    network = shaken(tiny(2, variant=variant, deep_supervision=True))
    sum(logits.square().mean() for logits in network(torch.randn(2, 2, 32, 48))).backward()
    assert [name for name, p in network.named_parameters() if p.grad is None or not p.grad.any()] == []


def test_deep_supervision_is_for_training_only():
    network, image = tiny(2, deep_supervision=True), torch.randn(2, 2, 32, 48)
    assert [logits.shape[2:] for logits in network(image)] == [(32, 48), (8, 12), (4, 6)]
    assert network.eval()(image).shape == (2, 3, 32, 48)


def test_feed_forward_convolution_starts_as_the_identity():
    tokens = torch.randn(2, 4 * 5 + 2 * 3, 8)
    assert torch.equal(DepthwiseConv(8, (3, 3), True, "auto")(tokens, [[4, 5], [2, 3]]), tokens)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("other", [{"backend": "reference"}, {"checkpointing": True}])
def test_same_weights_give_the_same_gradients(dims, other):
    network, twin = shaken(tiny(dims)), tiny(dims, **other)
    twin.load_state_dict(network.state_dict())
    image = torch.randn(2, 2, *[33, 24, 18][:dims])
    ours, theirs = gradients(network, image), gradients(twin, image)
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net)), torch.jit.script],
    ids=["copy", "pickle", "jit"],
)
def test_copies_predict_the_same(clone):
    network, image = shaken(tiny(3)).eval(), torch.randn(1, 2, 17, 20, 9)
    assert torch.allclose(clone(network)(image), network(image), atol=1e-4)


def test_training_forward_compiles_without_a_graph_break():
    network, image = shaken(tiny(3, deep_supervision=True)), torch.randn(2, 2, 16, 16, 32)
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    assert torch.allclose(compiled(image)[0], network(image)[0], atol=1e-4)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="tiny"):
        ConvFormer(2, 1, 2, "tinny")
    with pytest.raises(ValueError, match="2 spatial axes"):
        tiny(2)(torch.zeros(1, 2, 8, 8, 8))


def test_the_default_shape_exports_to_onnx(tmp_path):
    network, image = shaken(tiny(2)).eval(), torch.randn(1, 2, 32, 32)
    torch.onnx.export(network, (image,), tmp_path / "net.onnx", input_names=["x"], dynamo=False, opset_version=20)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"x": image.numpy()})
    assert torch.allclose(torch.from_numpy(logits), network(image), atol=1e-3)

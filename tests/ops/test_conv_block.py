"""The CPU's fast paths for convolutions and their norms, against torch's own layers in float64."""

import copy
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor

from monai_convformer import ConvFormer
from monai_convformer.networks.blocks import ConvNormAct
from monai_convformer.ops import NormAct, can_fold, convolution, fixed_weights, transposed_convolution
from monai_convformer.ops.convolution import cpu, op
from tests.ops.oracle import assert_close, compare

KERNELS = [(3, 3), (3, 3, 3), (1, 3, 3), (3, 1, 3), (3, 3, 1)]


@given(
    kernel=st.sampled_from(KERNELS),
    sides=st.tuples(*[st.integers(1, 19)] * 3),
    batch=st.integers(1, 3),
    widths=st.tuples(*[st.sampled_from([16, 32, 48])] * 2),
    threads=st.integers(1, 5),
    keep=st.booleans(),
)
def test_winograd_matches_torch_however_the_work_is_shared(kernel, sides, batch, widths, threads, keep):
    torch.manual_seed(0)
    x, weight = torch.randn(batch, widths[0], *sides[: len(kernel)]), torch.randn(widths[1], widths[0], *kernel)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.setattr(op, "LEAST_VOXELS", {2: 1, 3: 1})
        patch.setattr(cpu, "BLOCK", 8)
        patch.setattr(cpu, "KEPT_BYTES", 2**30 * keep)
        compare(
            lambda x, w, backend: convolution(x, w, [1] * len(kernel), backend), x, weight, path="_WinogradBackward"
        )


@pytest.mark.parametrize(("width", "kernel", "stride"), [(24, (3, 3), 1), (16, (3, 3), 2), (16, (1, 3), 1)])
def test_other_convolutions_are_torchs(width, kernel, stride):
    layer = torch.nn.Conv2d(width, width, kernel, stride, [side // 2 for side in kernel], bias=False)
    x = torch.randn(2, width, 9, 8)
    assert torch.equal(convolution(x, layer.weight, [stride] * 2), layer(x))


@pytest.mark.parametrize(
    ("inputs", "shape", "kernel", "stride"),
    [(128, (2, 2, 2), 3, 1), (16, (9, 1, 9), 3, 2), (1, (1, 9, 9), 3, 2), (1, (5, 9, 9), 7, 2), (16, (9, 1), 3, 2)],
)
def test_maps_no_larger_than_the_kernel_get_right_gradients(inputs, shape, kernel, stride):
    def results(convolve, dtype):
        parts = [part.bfloat16().to(dtype).movedim(-1, 1).requires_grad_() for part in (x, weight)]
        out = convolve(*parts, [stride] * len(shape))
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(dtype)
        return out, *torch.autograd.grad(out, parts, grad)

    def by_torch(x, weight, strides):
        return getattr(torch, f"conv{len(shape)}d")(x, weight, None, strides, kernel // 2)

    x, weight = torch.randn(2, *shape, inputs), torch.randn(32, *[kernel] * len(shape), inputs)
    for ours, exact in zip(results(convolution, torch.bfloat16), results(by_torch, torch.float64), strict=True):
        assert_close(ours, exact, tolerance=2**-7)


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bfloat16 here")
@pytest.mark.parametrize(
    ("inputs", "shape", "kernel", "stride"),
    [(1, (9, 12), (3, 3), (2, 2)), (16, (5, 9, 8), (3, 3, 3), (1, 1, 1)), (16, (1, 9, 8), (1, 3, 3), (1, 2, 1))],
)
def test_a_folded_block_is_its_layers_and_follows_their_weights(inputs, shape, kernel, stride):
    block, x = ConvNormAct(inputs, 16, kernel, stride, "auto").eval(), torch.randn(2, inputs, *shape)
    for _ in range(2):
        for values in block.adn.state_dict().values():
            values.copy_(torch.rand(values.shape) + 0.5)
        skip = torch.randn_like(block(x))
        with torch.no_grad(), torch.autocast("cpu"), fixed_weights():
            assert can_fold(x, block.conv, block.adn.N, "auto")
            folded = block(x, skip)
        assert_close(folded, skip + block.adn.A(block.adn.N(block.conv(x))), tolerance=2**-6)


def test_a_wrong_number_of_channels_is_refused():
    with pytest.raises(RuntimeError, match="channels"):
        convolution(torch.randn(1, 32, 8, 8), torch.randn(16, 16, 3, 3), [1, 1])


@pytest.mark.parametrize("block", [(2, 2), (1, 2), (2, 2, 2), (2, 2, 1), (1, 1, 1)])
def test_transposed_convolution(block):
    tensors = torch.randn(2, 8, *[3, 4, 5][: len(block)]), torch.randn(8, 3, *block), torch.randn(3)
    compare(transposed_convolution, *tensors, path="PermuteBackward0")


@pytest.mark.parametrize("shape", [(3, 16, 9, 31), (2, 48, 3, 5, 7)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("residual", [True, False])
def test_norm_act_and_its_running_statistics(shape, training, residual):
    torch.manual_seed(0)
    layers = {"auto": NormAct(len(shape) - 2, shape[1]).train(training)}
    layers["auto"].N.running_mean.normal_(30)
    layers["reference"] = copy.deepcopy(layers["auto"]).double()

    def run(x, weight, bias, *rest):
        *skip, backend = rest
        return torch.func.functional_call(layers[backend], {"N.weight": weight, "N.bias": bias}, (x, *skip))

    x = torch.randn(shape) + 30  # far from zero, where a careless variance cancels
    skip = [torch.randn(shape)] if residual else []
    compare(run, x, torch.randn(shape[1]), torch.randn(shape[1]), *skip, path="_NormActBackward")
    for pair in zip(layers["auto"].buffers(), layers["reference"].buffers(), strict=True):
        assert_close(*pair)


def test_the_kernels_take_and_give_bfloat16_maps():
    torch.manual_seed(0)
    x, norm = torch.randn(2, 16, 5, 6, 9).bfloat16(), NormAct(3, 16)
    layers = {"auto": norm, "reference": copy.deepcopy(norm).double()}
    weight = torch.randn(32, 16, 3, 3, 3)
    compare(lambda x, w, backend: convolution(x, w, [1] * 3, backend), x, weight, path="_WinogradBackward")
    compare(lambda x, backend: layers[backend](x, x), x, path="_NormActBackward")


def test_a_meta_tensor_stays_one():
    image = MetaTensor(torch.randn(1, 1, 16, 16), affine=torch.eye(4) * 2)
    logits = ConvFormer(2, 1, 2, "tiny").eval()(image)
    assert isinstance(logits, MetaTensor)
    assert torch.equal(logits.affine, image.affine)


def test_a_prediction_does_not_import_the_compiler():
    code = """import sys, torch, monai_convformer
with torch.no_grad():
    monai_convformer.ConvFormer(2, 1, 2, "tiny").eval()(torch.zeros(1, 1, 16, 16))
assert "torch._dynamo" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)

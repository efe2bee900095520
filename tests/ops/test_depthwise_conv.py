import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from monai_convformer.ops import depthwise_conv

both_backends = pytest.mark.parametrize("backend", ["reference", "numba"])


def random_inputs(shapes, kernel, batch=2, channels=32, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    sizes = [(batch, sum(map(math.prod, shapes)), channels), (channels, 1, *kernel), (channels,)]
    return [torch.randn(size, generator=generator, dtype=dtype, requires_grad=True) for size in sizes]


def results(backend, shapes, tokens, weight, bias):
    out = depthwise_conv(tokens, shapes, weight, bias, backend)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    return out, *torch.autograd.grad(out, [tensor for tensor in (tokens, weight, bias) if tensor is not None], grad)


@both_backends
@pytest.mark.parametrize(("layer", "shapes"), [("Conv2d", [(5, 7), (3, 2)]), ("Conv3d", [(3, 4, 5), (1, 2, 3)])])
def test_each_level_is_convolved_as_by_torch(backend, layer, shapes):
    conv = getattr(torch.nn, layer)(32, 32, 3, padding=1, groups=32)
    maps = [torch.randn(2, 32, *shape) for shape in shapes]
    tokens = torch.cat([level.flatten(2) for level in maps], 2).transpose(1, 2)
    expected = torch.cat([conv(level).flatten(2) for level in maps], 2).transpose(1, 2)
    assert_close(depthwise_conv(tokens, shapes, conv.weight, conv.bias, backend), expected)


@given(data=st.data(), dims=st.sampled_from([2, 3]), batch=st.integers(1, 3), channels=st.sampled_from([3, 16, 48]))
def test_kernel_agrees_with_the_reference(data, dims, batch, channels):
    shapes = data.draw(st.lists(st.tuples(*[st.integers(1, 9)] * dims), min_size=1, max_size=3))
    kernel = data.draw(st.tuples(*[st.sampled_from([3, 1])] * dims))
    tokens, weight, bias = random_inputs(shapes, kernel, batch, channels)
    inputs = (shapes, tokens, weight, bias if data.draw(st.booleans()) else None)
    assert_close(results("numba", *inputs), results("reference", *inputs), atol=5e-4, rtol=1e-4)


def test_weight_gradient_over_many_tokens():
    inputs = ([(67, 71)], *random_inputs([(67, 71)], (3, 3)))
    assert_close(results("numba", *inputs), results("reference", *inputs), atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("kernel", [(3, 3), (3, 1), (3, 3, 3), (1, 3, 3)])
def test_gradcheck(kernel):
    shapes = [shape[: len(kernel)] for shape in [(2, 3, 4), (1, 2, 1)]]
    assert torch.autograd.gradcheck(
        lambda tokens, *rest: depthwise_conv(tokens, shapes, *rest, backend="numba"),
        random_inputs(shapes, kernel, 1, 2, torch.float64),
    )


@both_backends
def test_half_precision_tokens_with_float32_weights(backend):
    shapes = [(4, 5)]
    tokens, weight, bias = random_inputs(shapes, (3, 3))
    with torch.autocast("cpu", torch.bfloat16):
        actual = results(backend, shapes, tokens.bfloat16(), weight, bias)
    assert [tensor.dtype for tensor in actual] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert_close(actual, results("reference", shapes, tokens, weight, bias), atol=0.15, rtol=0.03, check_dtype=False)


def test_empty_batch():
    tokens, weight, bias = random_inputs([(4, 5)], (3, 3), batch=0)
    assert depthwise_conv(tokens, [(4, 5)], weight, bias).shape == (0, 20, 32)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("tokens", (20, 32), "tokens must be"),
        ("tokens", (2, 21, 32), "20 tokens in all"),
        ("weight", (16, 1, 3, 3), "weight must be"),
        ("weight", (32, 2, 3, 3), "weight must be"),
        ("weight", (32, 1, 5, 5), "weight must be"),
        ("weight", (32, 1, 3, 3, 3), "weight must be"),
        ("bias", (16,), "bias must be"),
    ],
)
def test_bad_arguments_are_named(name, size, message):
    arguments = dict(zip(["tokens", "weight", "bias"], random_inputs([(4, 5)], (3, 3)), strict=True))
    with pytest.raises(ValueError, match=message):
        depthwise_conv(shapes=[(4, 5)], **arguments | {name: torch.zeros(size)})


def test_the_reference_has_right_gradients_in_bfloat16_on_a_map_of_two_planes():
    tokens, weight, bias = random_inputs([(2, 6, 6)], (3, 3, 3))
    half, full = (results("reference", [[2, 6, 6]], part, weight, bias) for part in (tokens.bfloat16(), tokens))
    assert all((one - other).abs().max() < 0.05 * other.abs().max() for one, other in zip(half, full, strict=True))

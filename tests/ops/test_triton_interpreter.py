"""The Triton kernels, run on the CPU by Triton's interpreter, against the references."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from math import prod

import pytest
import torch

from monai_convformer.ops import deformable_attention, depthwise_conv

pytest.importorskip("triton", reason="needs Triton")

from monai_convformer.ops.deformable_attention import gpu as deformable_attention_triton
from monai_convformer.ops.depthwise_conv import gpu as depthwise_conv_triton

VOLUMES = ((3, 4, 5), (1, 2, 3))
PICTURES = ((5, 7), (3, 2), (1, 1))
# The interpreter truncates to bfloat16 where a card rounds.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(scope="module")
def interpreter():
    """Another process, because Triton chooses between interpreting and compiling when it is imported."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=os.putenv, initargs=("TRITON_INTERPRET", "1")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(params=[2**30, 0], ids=["int32", "int64"])
def run(interpreter, request):
    interpreter(exec, f"from monai_convformer.ops.runtime import gpu; gpu.WIDE_FROM = {request.param}")
    torch.manual_seed(0)
    return interpreter


def assert_match(results, expected, dtypes):
    for result, wanted, dtype in zip(results, expected, dtypes, strict=True):
        assert result.dtype == dtype and result.is_contiguous()
        torch.testing.assert_close(result.float(), wanted, rtol=TOLERANCE[dtype], atol=1e-4)


def check_attention(run, value, shapes, locations, weights):
    exact = [tensor.float().clone().requires_grad_() for tensor in (value, locations, weights)]
    expected = deformable_attention(exact[0], shapes, *exact[1:], backend="reference")
    grad_out = torch.randn_like(expected).to(value.dtype)
    out = run(deformable_attention_triton.forward, value, shapes, locations, weights)
    grads = run(deformable_attention_triton.backward, grad_out, value, shapes, locations, weights)
    assert_match(
        (out, *grads),
        (expected, *torch.autograd.grad(expected, exact, grad_out.float())),
        (value.dtype, value.dtype, torch.float32, weights.dtype),
    )


@pytest.mark.parametrize(
    ("shapes", "queries", "channels", "points", "dtype", "weight_dtype"),
    [
        (VOLUMES, 19, 12, 2, torch.float32, torch.float32),
        (VOLUMES[:1], 17, 40, 1, torch.bfloat16, torch.float32),
        (PICTURES, 9, 5, 3, torch.float16, torch.float16),
        (PICTURES[:1], 2, 300, 1, torch.float32, torch.bfloat16),
        (PICTURES[:1], 1, 1, 1, torch.float32, torch.float32),
    ],
)
def test_attention_matches_the_reference(run, shapes, queries, channels, points, dtype, weight_dtype):
    value = torch.randn(2, sum(map(prod, shapes)), 2, channels).to(dtype)
    weights = torch.rand(2, queries, 2, len(shapes), points).to(weight_dtype)
    locations = torch.rand(*weights.shape, len(shapes[0])) * 1.6 - 0.3
    check_attention(run, value, shapes, locations, weights)


def test_attention_reads_nothing_for_wild_locations(run):
    wild = torch.tensor([float("nan"), float("inf"), -float("inf"), 1e30, -1e30, 2.0**31, -7.0])
    locations = torch.rand(1, 4, len(wild), 1, 1, 3)
    for axis in range(3):  # the last query stays inside
        locations[0, axis, :, 0, 0, axis] = wild
    value = torch.randn(1, prod(VOLUMES[0]), len(wild), 4)
    check_attention(run, value, VOLUMES[:1], locations, torch.rand(locations.shape[:-1]))


@pytest.mark.parametrize(
    ("shapes", "kernel", "channels", "has_bias", "dtype", "weight_dtype"),
    [
        (VOLUMES, (3, 3, 3), 5, True, torch.float32, torch.float32),
        (VOLUMES, (1, 3, 3), 16, False, torch.bfloat16, torch.float32),
        (VOLUMES[:1], (3, 1, 3), 1, True, torch.float16, torch.float16),
        (PICTURES, (3, 3), 3, True, torch.float32, torch.float32),
        (((17, 16), (2, 3)), (3, 1), 70, True, torch.float32, torch.float32),  # several blocks and partial sums
    ],
)
def test_convolution_matches_the_reference(run, shapes, kernel, channels, has_bias, dtype, weight_dtype):
    tokens, grad_out = torch.randn(2, 2, sum(map(prod, shapes)), channels).to(dtype)
    weight = torch.randn(channels, 1, *kernel).to(weight_dtype)
    bias = torch.randn(channels).to(weight_dtype) * has_bias
    exact = [tensor.float().clone().requires_grad_() for tensor in (tokens, weight, bias)]
    expected = depthwise_conv(exact[0], shapes, *exact[1:], backend="reference")
    out = run(depthwise_conv_triton.forward, tokens, shapes, weight, bias if has_bias else None)
    grads = run(depthwise_conv_triton.backward, grad_out, tokens, shapes, weight)
    assert_match(
        (out, *grads),
        (expected, *torch.autograd.grad(expected, exact, grad_out.float())),
        (dtype, dtype, weight_dtype, weight_dtype),
    )

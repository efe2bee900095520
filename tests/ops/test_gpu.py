"""The public ops on a CUDA device. Most tests share their sizes, so that few kernels are compiled."""

from math import prod

import pytest
import torch

from monai_convformer.ops import deformable_attention, depthwise_conv

pytestmark = pytest.mark.gpu

VOLUMES = ((7, 9, 11), (3, 4, 5))
PICTURES = ((21, 30), (5, 4))
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def attention_case(dtype=torch.bfloat16, shapes=VOLUMES, channels=64):
    torch.manual_seed(0)
    value = torch.randn(2, sum(map(prod, shapes)), 3, channels).to(dtype)
    weights = torch.rand(2, 301, 3, len(shapes), 4)
    sides = torch.tensor(shapes)[:, None]
    cells = (torch.rand(*weights.shape, len(shapes[0])) * (sides + 3) - 2).floor()  # some are outside
    # Away from voxel centres, where the gradient jumps and rounding would pick the side.
    locations = (cells + 0.55 + 0.9 * torch.rand_like(cells)) / sides
    locations[0, :4, 0, 0, 0, 0] = torch.tensor([float("nan"), float("inf"), -float("inf"), 1e30])

    def op(value, locations, weights, backend="auto"):
        return deformable_attention(value, shapes, locations, weights, backend=backend)

    return op, [value.cuda(), locations.cuda(), weights.cuda()]


def convolution_case(dtype=torch.bfloat16, shapes=VOLUMES, channels=64):
    torch.manual_seed(0)
    tokens = torch.randn(2, sum(map(prod, shapes)), 3 * channels).to(dtype)
    weight, bias = torch.randn(3 * channels, 1, *[3] * len(shapes[0])), torch.randn(3 * channels)

    def op(tokens, weight, bias, backend="auto"):
        return depthwise_conv(tokens, shapes, weight, bias, backend=backend)

    return op, [tokens.cuda(), weight.cuda(), bias.cuda()]


both_ops = pytest.mark.parametrize("case", [attention_case, convolution_case])


def step(op, inputs, **options):
    """The output, then the gradients, for a fixed upstream gradient that every dtype holds exactly."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = op(*leaves, **options)
    grad_out = (torch.arange(out.numel(), device=out.device) ** 2 % 61 - 30).view(out.shape).to(out.dtype) / 32
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_out)]


def assert_match(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        tolerance, wanted = TOLERANCE[result.dtype], wanted.cpu().float()
        torch.testing.assert_close(result.cpu().float(), wanted, rtol=tolerance, atol=1e-4 * wanted.abs().max().item())


@both_ops
@pytest.mark.parametrize(
    ("dtype", "shapes", "channels"),
    [
        (torch.bfloat16, VOLUMES, 64),
        (torch.float32, VOLUMES[:1], 13),
        (torch.float16, PICTURES, 16),
    ],
)
def test_triton_matches_the_reference(case, dtype, shapes, channels):
    op, inputs = case(dtype, shapes, channels)
    results = step(op, inputs, backend="triton")
    assert [result.dtype for result in results] == [dtype, *(tensor.dtype for tensor in inputs)]
    assert_match(results, step(op, [tensor.cpu().float() for tensor in inputs], backend="reference"))


@pytest.mark.parametrize(
    ("case", "kernels"), [(attention_case, {"_forward", "_backward"}), (convolution_case, {"_convolve", "_correlate"})]
)
def test_auto_chooses_triton(case, kernels, monkeypatch):
    import triton

    op, inputs = case()
    step(op, inputs)  # the check on first use launches kernels even if it then rejects them
    launched, launch = set(), triton.JITFunction.run

    def spy(self, *args, **kwargs):
        launched.add(self.__name__)
        return launch(self, *args, **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", spy)
    step(op, inputs)
    assert launched == kernels


@both_ops
def test_compiles_to_one_graph(case):
    op, inputs = case()
    assert_match(step(torch.compile(op, fullgraph=True), inputs), step(op, inputs))


@both_ops
def test_never_waits_for_the_device(case):
    op, inputs = case()
    step(op, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(op, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@both_ops
def test_replays_from_a_cuda_graph(case):
    op, inputs = case()
    step(op, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(op, inputs)
    inputs[0].neg_()
    graph.replay()
    assert_match(results, step(op, inputs))


@both_ops
def test_deterministic_mode_repeats_exactly(case):
    op, inputs = case(torch.float32, VOLUMES[:1], 13)  # rounding to half precision would hide the order of sums
    usual = step(op, inputs, backend="triton")
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (step(op, inputs, backend="triton") for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert_match(first, usual)


@pytest.fixture
def huge():
    """A picture of more than 2^31 elements, zero but for its last 4 rows; and those rows after one row of zeros."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    torch.manual_seed(0)
    picture = torch.zeros(1, (2**18 + 8) * 128, 64, dtype=torch.bfloat16, device="cuda")
    picture[:, -4 * 128 :].normal_()
    return picture, picture[:, -5 * 128 :].cpu().float()


def test_attention_beyond_32_bit_offsets(huge):
    picture, tail = huge
    weights = torch.rand(1, 50, 1, 1, 2)
    cells = torch.rand(*weights.shape, 2) * torch.tensor([3, 127]) + torch.tensor([1, 0])

    def run(tokens, backend):
        shape = (tokens.size(1) // 128, 128)
        locations = (cells.floor() + torch.tensor([shape[0] - 5, 0]) + 0.75) / torch.tensor(shape)
        inputs = [tokens[:, :, None], locations.to(tokens.device), weights.to(tokens.device)]
        out, grad_value, _, grad_weights = step(
            lambda value, *rest: deformable_attention(value, (shape,), *rest, backend=backend), inputs
        )
        return [result.cpu().float() for result in (out, grad_value[:, -tail.size(1) :], grad_weights)]

    # On a side this long, float32 places a point only to 1/32 of a voxel.
    for result, wanted in zip(run(picture, "triton"), run(tail, "reference"), strict=True):
        assert (result - wanted).norm() < 0.1 * wanted.norm()


def test_convolution_beyond_32_bit_offsets(huge):
    picture, tail = huge
    weight = torch.randn(64, 1, 3, 3)

    def run(tokens, backend):
        leaves = [tokens.detach().requires_grad_(), weight.to(tokens.device).detach().requires_grad_()]
        out = depthwise_conv(leaves[0], ((tokens.size(1) // 128, 128),), leaves[1], None, backend=backend)
        grad_tokens, grad_weight = torch.autograd.grad(out, leaves, tokens)
        return out.detach()[:, -tail.size(1) :], grad_tokens[:, -tail.size(1) :], grad_weight

    assert_match(run(picture, "triton"), run(tail, "reference"))

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from monai_convformer.ops import deformable_attention
from monai_convformer.ops.deformable_attention.reference import reference

LEVELS = {2: [(5, 7), (3, 2)], 3: [(4, 5, 7), (2, 3, 4)]}
both_dims = pytest.mark.parametrize("dims", [2, 3])


@pytest.fixture(params=["reference", "numba", "gather"])
def attend(request):
    if request.param == "gather":
        return lambda *args: reference(*args, gather=True)
    return lambda *args: deformable_attention(*args, backend=request.param)


def random_inputs(shapes, batch=2, queries=19, heads=2, channels=16, points=4, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    value = torch.randn(batch, sum(map(math.prod, shapes)), heads, channels, generator=generator, dtype=dtype)
    size = (batch, queries, heads, len(shapes), points)
    locations = torch.rand(*size, len(shapes[0]), generator=generator, dtype=dtype) * 1.6 - 0.3
    return value, locations, torch.randn(size, generator=generator, dtype=dtype)


def results(function, shapes, *inputs):
    value, locations, weights = inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(value, shapes, locations, weights)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    return out, *torch.autograd.grad(out, inputs, grad)


def voxels(shape):
    return torch.cartesian_prod(*[torch.arange(side, dtype=torch.float32) for side in shape])


def read_ramp(attend, shapes, level, positions):
    """Samples one level at `positions`, in voxels, where the value is each voxel's index plus one."""
    dims = len(shapes[0])
    value = torch.nn.functional.pad(torch.cat([voxels(shape) + 1 for shape in shapes]), (0, 16 - dims))
    locations = (positions + 0.5) / torch.tensor(shapes[level])
    locations = locations[None, :, None, None, None].expand(-1, -1, 1, len(shapes), 4, -1)
    weights = torch.zeros(locations.shape[:-1])
    weights[..., level, :] = 0.25
    return attend(value[None, :, None], shapes, locations, weights)[0, :, :dims]


@both_dims
@pytest.mark.parametrize("level", [0, 1])
def test_voxel_centres_read_their_own_voxel(attend, dims, level):
    own = voxels(LEVELS[dims][level])
    assert_close(read_ramp(attend, LEVELS[dims], level, own), own + 1)


@both_dims
@pytest.mark.parametrize("level", [0, 1])
def test_a_unit_offset_moves_one_voxel_along_its_axis(attend, dims, level):
    shape = LEVELS[dims][level]
    for axis in range(dims):
        moved = voxels(shape) + torch.eye(dims)[axis]
        inside = moved[:, axis, None] < shape[axis]
        assert_close(read_ramp(attend, LEVELS[dims], level, moved), (moved + 1) * inside)


@both_dims
def test_the_corner_of_the_map_fades_to_zero(attend, dims):
    assert_close(read_ramp(attend, LEVELS[dims], 0, torch.full((1, dims), -0.5)), torch.full((1, dims), 0.5**dims))


@both_dims
@pytest.mark.parametrize("far", [-0.6, 1.6, 3e9, -3e9, 3e38, math.inf, -math.inf, math.nan])
def test_points_outside_add_nothing_and_get_no_gradient(attend, dims, far):
    for axis in range(dims):
        value, locations, weights = random_inputs(LEVELS[dims])
        locations[..., axis] = far
        assert not any(result.any() for result in results(attend, LEVELS[dims], value, locations, weights))


@given(data=st.data(), dims=st.sampled_from([2, 3]), batch=st.integers(1, 3), queries=st.integers(1, 40))
def test_kernel_and_gather_agree_with_grid_sample(data, dims, batch, queries):
    shapes = data.draw(st.lists(st.tuples(*[st.integers(1, 6)] * dims), min_size=1, max_size=3))
    inputs = random_inputs(shapes, batch, queries, heads=data.draw(st.integers(1, 3)))
    expected = results(reference, shapes, *inputs)
    assert_close(results(deformable_attention, shapes, *inputs), expected, atol=2e-4, rtol=1e-4)
    assert_close(results(lambda *args: reference(*args, gather=True), shapes, *inputs), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("dims", "channels", "points"), [(2, 6, 1), (3, 5, 3)])
def test_gradcheck_with_odd_widths(dims, channels, points):
    shapes = [shape[:dims] for shape in [(2, 3, 2), (1, 2, 2)]]
    inputs = random_inputs(shapes, 1, 3, 2, channels, points, torch.float64)
    assert_close(results(deformable_attention, shapes, *inputs), results(reference, shapes, *inputs))
    assert torch.autograd.gradcheck(
        lambda value, *rest: deformable_attention(value, shapes, *rest, backend="numba"),
        [tensor.requires_grad_() for tensor in inputs],
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_coordinates_stay_float32_under_autocast(attend, dtype):
    shapes = [(2, 1000)]  # half precision would be up to two voxels off
    value, locations, weights = random_inputs(shapes)
    value, weights = value.to(dtype), weights.to(dtype)
    with torch.autocast("cpu", dtype):
        out, *grads = results(attend, shapes, value, locations, weights)
    assert [tensor.dtype for tensor in (out, *grads)] == [dtype, dtype, torch.float32, dtype]
    assert_close(out.float(), reference(value.float(), shapes, locations, weights.float()), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("empty", ["batch", "queries", "points"])
def test_empty_inputs(empty):
    value, locations, weights = random_inputs(LEVELS[3], **{empty: 0})
    assert_close(deformable_attention(value, LEVELS[3], locations, weights), torch.zeros(*weights.shape[:2], 32))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("value", lambda value: value[0], "value must be"),
        ("value", lambda value: value[:, 1:], "41 tokens in all, but the input has 40"),
        ("value", lambda value: value.long(), "value must be floating-point"),
        ("shapes", lambda _: [], "one list of sides"),
        ("shapes", lambda _: [41, 1], "one list of sides"),
        ("shapes", lambda _: [(5, 7), (3, 2, 1)], "all 2D or all 3D"),
        ("shapes", lambda _: [(5, 7), (-3, -2)], "positive"),
        ("locations", lambda locations: locations[:1], "locations must be"),
        ("locations", lambda locations: locations[:, :, :1], "locations must be"),
        ("locations", lambda locations: locations[:, :, :, :1], "locations must be"),
        ("locations", lambda locations: locations[..., :1], "locations must be"),
        ("weights", lambda weights: weights[:, 1:], "weights must be"),
        ("weights", lambda weights: weights.to("meta"), "weights is on meta"),
    ],
)
def test_bad_arguments_are_named(name, spoil, message):
    arguments = dict(zip(["value", "locations", "weights"], random_inputs(LEVELS[2]), strict=True), shapes=LEVELS[2])
    with pytest.raises(ValueError, match=message):
        deformable_attention(**arguments | {name: spoil(arguments[name])})

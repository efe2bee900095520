"""The CPU's kernels for the softmax, the layer norm, the loss and the augmentation, against their references."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer.ops import add_norm, dice_sums, sample_patches, softmax
from monai_convformer.ops.dice_sums import cpu
from monai_convformer.ops.runtime.cpu import launch
from tests.ops.oracle import assert_close, compare

dtypes = st.sampled_from([torch.float32, torch.bfloat16])


def test_vectors_round_to_bfloat16_as_torch_does():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, torch.inf, -torch.inf, 0.0])
    values = torch.cat([torch.randn(122) * 100, ties])[None]
    rounded = torch.empty(128, 1, dtype=torch.bfloat16)
    launch(lambda _, __, *arrays: cpu._to_rows(*arrays), 1, values, rounded)
    assert torch.equal(rounded.T, values.bfloat16())


@given(lanes=st.sampled_from([4, 12]), rows=st.integers(1, 50), spread=st.sampled_from([1, 10]), dtype=dtypes)
def test_softmax(lanes, rows, spread, dtype):
    torch.manual_seed(0)
    compare(softmax, (torch.randn(rows, 3, lanes) * spread + 90).to(dtype), path="_SoftmaxBackward")


@given(width=st.sampled_from([16, 48]), tokens=st.integers(1, 300), dtype=dtypes)
def test_add_norm(width, tokens, dtype):
    torch.manual_seed(0)
    tensors = *(torch.randn(2, 2, tokens, width) + 5).to(dtype), *torch.randn(2, width)
    compare(lambda *args: add_norm(*args[:4], 1e-5, args[4]), *map(torch.clone, tensors), path="_AddNormBackward")


@given(
    classes=st.sampled_from([2, 3, 9, 40]),
    shape=st.sampled_from([(1, 5), (7, 23), (5, 6, 7), (90, 100)]),
    partial=st.booleans(),
    dtype=dtypes,
)
def test_dice_sums(classes, shape, partial, dtype):
    torch.manual_seed(0)
    label = torch.randint(classes + partial, (2, 1, *shape))
    drawn = (torch.rand(2, 3, classes) < 0.5).float() if partial else None

    def sums(logits, backend):
        own = None if drawn is None else drawn.to(torch.promote_types(logits.dtype, torch.float32))
        cross_entropy, of_structures = dice_sums(logits, label, own, backend)
        return torch.cat([cross_entropy[None], of_structures.flatten() / label.numel()])

    compare(sums, (3 * torch.randn(2, classes, *shape)).to(dtype), path="_ConfusionBackward")


def test_a_voxel_that_is_hopelessly_wrong_still_pulls():
    logits = torch.tensor([500.0, -500.0]).view(1, 2, 1, 1).requires_grad_()
    dice_sums(logits, torch.ones(1, 1, 1, 1))[0].backward()
    assert logits.grad.flatten().tolist() == pytest.approx([1, -1])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_no_number_gives_no_gradient(bad):
    logits = torch.zeros(1, 3, 4, 4)
    logits[0, 1, 2, 2] = bad
    dice_sums(logits.requires_grad_(), torch.zeros(1, 1, 4, 4))[0].backward()
    assert logits.grad.isnan().any()


@given(sides=st.lists(st.integers(1, 12), min_size=2, max_size=3), channels=st.integers(1, 3), reach=st.floats(0.5, 3))
def test_sample_patches(sides, channels, reach):
    torch.manual_seed(0)
    image, label = torch.randn(2, channels, *sides), torch.randint(256, (2, 1, *sides), dtype=torch.uint8)
    grid = (torch.rand(2, len(sides), *np.add(sides, 8)) * 2 - 1) * reach
    ours, theirs = (sample_patches(image, label, grid, backend) for backend in ("numba", "reference"))
    assert_close(ours[0], theirs[0])
    assert torch.equal(ours[1], theirs[1])

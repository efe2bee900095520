import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from monai_convformer.ops import upsampled_argmax


@pytest.mark.parametrize("backend", ["numba", "reference"])
@given(
    st.integers(0, 999),
    st.integers(1, 9),
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 40)), min_size=3, max_size=3),
)
def test_the_chosen_class_has_the_best_interpolated_score(backend, seed, classes, sides):
    coarse, fine = [old for old, _ in sides], [old + more for old, more in sides]
    smooth = torch.randn(1, classes, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    scores = F.interpolate(smooth, coarse, mode="trilinear")
    full = F.interpolate(scores, fine, mode="trilinear")[0]
    chosen = upsampled_argmax(scores[0], fine, backend)
    assert chosen.dtype == torch.uint8
    assert torch.allclose(full.gather(0, chosen[None].long())[0], full.amax(dim=0), atol=1e-5)


def test_a_class_that_wins_at_no_corner_can_win_between_them():
    scores = torch.tensor([[1.0, -1.0], [-1.0, 1.0], [0.5, 0.5]]).view(3, 1, 1, 2)
    assert upsampled_argmax(scores, (1, 1, 5)).flatten().tolist() == [0, 0, 2, 1, 1]


def test_the_last_of_256_classes_survives_and_more_are_refused():
    assert upsampled_argmax(torch.arange(256.0).view(-1, 1, 1, 1), (2, 2, 2)).unique().tolist() == [255]
    with pytest.raises(ValueError, match="256"):
        upsampled_argmax(torch.zeros(257, 1, 1, 1), (2, 2, 2))

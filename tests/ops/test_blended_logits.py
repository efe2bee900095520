import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer.ops.blended_logits.op import blended_logits


def example(starts, seed=0):
    random = torch.Generator().manual_seed(seed)
    places = torch.tensor([(index % 2, *start) for index, start in enumerate(starts)])
    features, layers = (
        torch.randn(len(starts), 3, 4, 8, generator=random),
        torch.randn(2, 2, 2, 8, 19, generator=random),
    )
    return (
        features,
        torch.rand(len(starts), 6, 8, generator=random) + 0.01,
        places,
        layers,
        torch.randn(19, generator=random),
    )


@given(st.lists(st.tuples(st.integers(-5, 6), st.integers(-7, 8)), max_size=5), st.integers(0, 99))
def test_the_kernel_gives_the_mean_of_the_windows_logits(starts, seed):
    given = *example([(-1, 0), (3, -1), (1, 1), (-2, 3), *starts], seed), (7, 9)
    torch.testing.assert_close(blended_logits(*given, "numba"), blended_logits(*given, "reference"))


def test_what_would_read_outside_an_array_is_refused():
    features, weights, places, layers, bias = example([(0, 0), (0, 0)])
    with pytest.raises(ValueError, match="weights"):
        blended_logits(features[:, 1:], weights, places, layers, bias, (6, 8))
    with pytest.raises(ValueError, match="layer"):
        blended_logits(features, weights, places, layers[:1], bias, (6, 8))

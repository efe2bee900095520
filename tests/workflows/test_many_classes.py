"""With many classes, the windows' features stand in for the logits, and give the same results."""

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer
from monai.transforms import Activationsd, Compose, Flipd
from scipy import ndimage

from monai_convformer import ConvFormer, UserError
from monai_convformer.data.task import read_task
from monai_convformer.data.window_logits import WindowLogits
from monai_convformer.workflows import (
    KeepLargestd,
    LoadScand,
    NormalizeByRuled,
    Predictor,
    ToScanGridd,
    ToWorkingGridd,
    WindowInferer,
)
from monai_convformer.workflows.infer import features
from tests.workflows.support import ARCHITECTURE, ROOT

CLASSES = 19


def model(patch=(16, 16, 16), stride=2, steps=(), before=(), after=(), **windows):
    keys = {"labels": {f"class {n}": n for n in range(CLASSES)}, "spacing": [1.0] * len(patch), "patch": patch}
    task = read_task(ROOT / "models/hippocampus/configs/task.json")
    task = task.model_copy(update=keys | {"slice_axis": 2 if len(patch) == 2 else None})
    torch.manual_seed(0)
    network = ConvFormer(len(patch), 1, CLASSES, "tiny", strides=[stride, 2, 2, 2], architecture=ARCHITECTURE).eval()
    network.decoder.deconv_stem.conv.weight.data *= 30  # so that many classes win
    pre = Compose([LoadScand(task), ToWorkingGridd(task), NormalizeByRuled(task), *steps])
    specks = KeepLargestd(dict.fromkeys(range(1, CLASSES), 4), task.class_names)
    post = Compose([*before, specks, ToScanGridd(pre), *after])
    return Predictor(task, network, WindowInferer(patch, **windows), pre, post, amp=False)


def scan(shape=(21, 14, 13), spacing=(1.2, 0.8, 1.9), order=(0, 1, 2)):
    voxels = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 1.5)
    return nib.Nifti1Image(voxels.astype("f"), np.diag([*spacing, 1])[[*order, 3]])


@pytest.fixture
def both(monkeypatch):
    """What some work gives from the logits, and from the features."""

    def both(work):
        expected = work()
        monkeypatch.setattr(features, "LEAST_LOGITS", 0)
        return expected, work()

    return both


@pytest.mark.parametrize(
    ("settings", "image"),
    [
        ({}, scan()),
        ({}, scan((19, 27, 40), (-1, 0.7, -0.6), (2, 0, 1))),
        ({"overlap": 0.3, "mode": "constant", "sw_batch_size": 1}, scan((25, 9, 24), (1, -1, 1), (0, 2, 1))),
        ({"stride": (2, 2, 1), "patch": (16, 16, 8)}, scan()),
        ({"patch": (16, 16)}, scan((23, 18, 4), (-1.1, 1, 5))),
    ],
    ids=["odd sides", "turned", "own windows", "thick slices", "by slices"],
)
def test_features_give_the_same_logits_specks_mask_and_probabilities(settings, image, both):
    predictor = model(**settings)
    expected, case = both(lambda: predictor.finish(predictor.case(image)))
    assert isinstance(case["logits"], WindowLogits) and isinstance(expected["logits"], torch.Tensor)
    torch.testing.assert_close(case["logits"].float(), expected["logits"], rtol=1e-4, atol=1e-4)
    assert case["removed"] == expected["removed"] and len({speck["class"] for speck in case["removed"]}) > 3
    np.testing.assert_array_equal(case["mask"], expected["mask"])
    probabilities = [one["grid"].probabilities_to_scan(one["logits"], predictor.space) for one in (case, expected)]
    np.testing.assert_allclose(*probabilities, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": [Flipd("image", 0)]},
        {"before": [Activationsd("pred", softmax=True)]},
        {"after": [Flipd("pred", 0)]},
        {"mirror": True, "mirror_axes": [0]},
    ],
    ids=["own preprocessing", "own step before ours", "own step after ours", "mirrored"],
)
def test_users_own_parts_give_the_same_mask(settings, both):
    predictor = model(**settings)
    np.testing.assert_array_equal(*both(lambda: predictor(scan())))


def test_an_ensemble_and_a_stock_inferer_give_the_same_mask(both):
    predictor, other = model(), model(overlap=0.25)
    predictor.others, predictor.inferer = [other], SlidingWindowInferer((16, 16, 16))
    np.testing.assert_array_equal(*both(lambda: predictor(scan())))


def test_the_whole_logits_are_never_made_and_the_network_keeps_its_last_layer(monkeypatch):
    monkeypatch.setattr(features, "LEAST_LOGITS", 0)
    monkeypatch.delattr(WindowLogits, "float")
    predictor = model()
    assert predictor(scan()).any() and predictor.probabilities(scan()).shape[0] == CLASSES
    predictor.network.decoder.deconv_stem.conv.bias.data[3] = np.nan
    with pytest.raises(UserError, match="no number"):
        predictor(scan())

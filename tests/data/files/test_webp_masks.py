"""WebP is lossy or lossless under one suffix."""

import numpy as np
import pytest
from PIL import Image

from monai_convformer.data.files import read_labels
from monai_convformer.utils.errors import UserError
from tests.data.files.test_labels import DISC, PICTURE, RINGS


def saved(path, values, **options):
    Image.fromarray(values.astype(np.uint8)).save(path, **options)
    return read_labels(path, PICTURE).values


@pytest.mark.parametrize("quality", [30, 80, 95, 100])
def test_a_lossy_mask_is_cut_to_two_levels(tmp_path, quality):
    assert np.array_equal(saved(tmp_path / "a.webp", DISC * 255, quality=quality), DISC * 255)


def test_several_classes_are_kept_only_without_loss(tmp_path):
    classes = np.array([0, 128, 255])[RINGS]
    assert np.array_equal(saved(tmp_path / "a.webp", classes, lossless=True), classes)
    with pytest.raises(UserError, match="neither a binary mask nor flat classes"):
        saved(tmp_path / "a.webp", classes, quality=100)

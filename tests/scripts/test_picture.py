"""The README's picture of a mask."""

import numpy as np

from monai_convformer.reports.overlay import COLOURS, Scene
from scripts import picture


def test_a_surface_shows_the_nearer_structure_with_the_head_up(monkeypatch):
    monkeypatch.setattr(picture, "SIDE", 60)
    classes = np.zeros((20, 20, 20), np.uint8)
    classes[11:19, 11:19, 11:19], classes[11:19, 1:9, 11:19] = 1, 2  # both right and superior; the first in front
    scene = Scene(classes[None], [classes], (1, 1, 1), False)
    for from_behind, index, column in ((False, 1, 15), (True, 2, 45)):
        drawn = np.asarray(picture.surface(scene, from_behind))
        np.testing.assert_allclose(drawn[15, column], np.multiply(COLOURS[index], 0.865), atol=2)
        assert not drawn[30:].any() and not drawn[:, 60 - column].any()

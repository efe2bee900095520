from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nibabel.orientations import apply_orientation, inv_ornt_aff

from monai_convformer import ConvFormer
from monai_convformer.data.files.nifti import geometry_header
from monai_convformer.data.files.scan import picture_scan, volume_scan
from monai_convformer.networks.attention import initial_offsets
from monai_convformer.reports.charts import MOST_POINTS, curve, ticks
from monai_convformer.reports.overlay import COLOURS, LARGEST_PICTURE, Scene, overlay
from monai_convformer.reports.planes import Plane, fullest_slice
from monai_convformer.reports.sampling import record_samples


def where(picture, colour):
    """The middle of the pixels of that colour, as x and y from 0 to 1."""
    return (np.argwhere((np.asarray(picture) == colour).all(axis=-1)).mean(axis=0)[::-1] + 0.5) / picture.size


@pytest.mark.parametrize("shape", [(40, 60), (3000, 2000)])
def test_a_picture_is_outlined_where_its_mask_is(shape):
    classes = np.zeros(shape, np.uint8)
    classes[shape[0] // 10 : shape[0] * 3 // 10, shape[1] * 6 // 10 : shape[1] * 8 // 10] = 2
    picture = overlay(picture_scan(np.full(shape, 90, np.uint8), Path("a.png")), classes)
    assert max(picture.size) == min(max(shape), LARGEST_PICTURE)
    assert picture.getpixel((0, 0)) == (90, 90, 90)
    np.testing.assert_allclose(where(picture, COLOURS[2]), [0.7, 0.2], atol=0.01)


@given(order=st.permutations(range(3)), signs=st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_a_volume_is_shown_one_way_however_it_is_stored(order, signs):
    ras = np.zeros((10, 12, 8), np.uint8)
    ras[7:9, 9:11, 1:3] = 1  # right, anterior, inferior
    turn = np.column_stack([order, signs])
    stored, affine = apply_orientation(ras, turn), np.diag([1.2, 1, 1.5, 1]) @ inv_ornt_aff(turn, ras.shape)
    scan = volume_scan(stored[None], affine, Path("a.nii"), geometry_header(affine, stored.shape), oriented=True)
    picture = overlay(scan, stored)
    side = picture.height
    axial, coronal, sagittal = (picture.crop((n * (side + 4), 0, n * (side + 4) + side, side)) for n in range(3))
    np.testing.assert_allclose(where(axial, COLOURS[1]), [0.2, 1 / 6], atol=0.01)
    np.testing.assert_allclose(where(coronal, COLOURS[1]), [0.2, 0.75], atol=0.01)
    np.testing.assert_allclose(where(sagittal, COLOURS[1]), [1 / 6, 0.75], atol=0.01)
    assert Scene.of(scan, [stored]).plane().cut[:2] == (None, None)


@pytest.mark.parametrize(("cut", "is_picture"), [([None, None], True), ([None, None], False), ([None, 2, None], False)])
def test_a_point_is_placed_on_its_voxel(cut, is_picture):
    shape, voxel = (5, 7, 6)[: len(cut)], (1, 2, 4)[: len(cut)]
    classes = np.zeros(shape, np.uint8)
    classes[voxel] = 1
    plane = Plane.of(cut, shape, 10, is_picture)
    drawn = np.argwhere(np.asarray(plane.classes(classes))).mean(axis=0)[::-1] + 0.5
    np.testing.assert_allclose(plane.locate((np.array(voxel) + 0.5) / shape), drawn)


def test_one_voxel_of_a_large_volume_is_shown():
    classes = np.zeros((300, 300, 9), np.uint8)
    assert fullest_slice([classes], 2) == 4
    classes[101, 55, 7] = 1
    assert [fullest_slice([classes], axis) for axis in range(3)] == [101, 55, 7]


@given(low=st.floats(-1e6, 1e6), span=st.floats(0, 1e6))
def test_a_few_ticks_enclose_any_range(low, span):
    levels = ticks(low, low + span)
    slack = 1e-6 * (levels[1] - levels[0])
    assert levels[0] - slack <= low <= low + span <= levels[-1] + slack and 2 <= len(levels) <= 8


def test_a_long_curve_with_gaps_stays_small_and_valid():
    chart = ElementTree.fromstring(curve("<&>", [(step, 1 / step if step % 7 else np.nan) for step in range(1, 9999)]))
    points = np.array([point.split(",") for point in chart.find("{*}polyline").get("points").split()], float)
    assert len(points) == MOST_POINTS and (np.diff(points, axis=0) >= 0).all()
    assert "no values" in curve("loss", [(1, np.nan)])


@pytest.mark.parametrize("shape", [(32, 48), (16, 32, 16)])
def test_an_untrained_network_samples_at_its_initial_offsets(shape):
    near, point = {"first_attended": 0, "far": False}, np.array([0.3, 0.8, 0.6])
    network = ConvFormer(len(shape), 1, 2, "tiny", architecture=near, backend="reference").eval()
    blocks = record_samples(network, torch.randn(1, *shape), point[: len(shape)])
    first, sides = blocks[0], np.array(shape) // 4
    assert (np.abs(first.token - point[: len(shape)]) <= 0.5 / sides).all()
    _, heads, _, points = first.weights.shape
    offsets = (first.locations[0, :, 0] - first.token) * sides
    np.testing.assert_allclose(offsets, initial_offsets(len(shape), heads, points), atol=1e-4)
    assert blocks[-1].weights.shape[2] == 3
    assert not any(module._forward_pre_hooks for module in network.modules())

"""A generated heart CT dataset in the MM-WHS layout, for the demo and the tests.

The blood pools have overlapping intensities, and so have unlabelled vessels and bone: only shape and position tell
the seven structures apart.
"""

from pathlib import Path

import nibabel as nib
import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_convformer.utils.storage import atomic_write

MYOCARDIUM, LEFT_ATRIUM, LEFT_VENTRICLE, RIGHT_ATRIUM, RIGHT_VENTRICLE = 205, 420, 500, 550, 600
AORTA, PULMONARY_ARTERY = 820, 850

# In millimetres from the heart's centre, towards the patient's right, front and head. Later parts cover earlier ones.
# Each part is a label, the two ends of its axis, and the radii of the ellipsoid that is swept along it.
_HEART = (
    (RIGHT_ATRIUM, (36, -2, -18), (35, -4, -2), (19, 21, 19)),
    (RIGHT_VENTRICLE, (12, 22, -20), (-4, 30, -22), (24, 20, 24)),
    (LEFT_ATRIUM, (8, -30, 10), (-10, -28, 12), (20, 17, 18)),
    (PULMONARY_ARTERY, (-8, 28, 10), (-22, 6, 42), (14, 14, 14)),
    (AORTA, (8, 2, 8), (16, 6, 44), (15, 15, 15)),
    (MYOCARDIUM, (-16, -4, -16), (-30, 6, -27), (29, 28, 28)),
    (LEFT_VENTRICLE, (-14, -4, -13), (-29, 6, -26), (18, 17, 17)),
)


def write_phantom(folder: str | Path, cases: int = 20, seed: int = 0) -> Path:
    """Write ct_train/ct_train_1001_image.nii.gz, ct_train_1001_label.nii.gz, ... under `folder`, and return it."""
    folder = Path(folder)
    for index in range(cases):
        image, label, affine = make_case(np.random.default_rng([seed, index]))
        for kind, voxels in (("image", image), ("label", label)):
            volume = nib.Nifti1Image(voxels, affine)
            volume.set_qform(affine, code="scanner")
            volume.header.set_xyzt_units("mm")
            with atomic_write(folder / "ct_train" / f"ct_train_{1001 + index}_{kind}.nii.gz") as partial:
                nib.save(volume, partial)
    return folder


def make_case(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One scan in Hounsfield units, its label map, and their voxel-to-RAS affine."""
    side = rng.integers(46, 51)
    shape = np.array([side, side, rng.integers(38, 43)])
    steps = rng.uniform(3.3, 3.7, 2)[[0, 0, 1]] * (-1, -1, 1)  # stored as LPS, as scanners do
    affine = nib.affines.from_matvec(np.diag(steps), -steps * (shape - 1) / 2)
    body = nib.affines.apply_affine(affine, np.moveaxis(np.indices(tuple(shape)), 0, -1)) + _warp(rng, shape)
    pose = Rotation.from_euler("xyz", rng.uniform(-12, 12, 3), degrees=True).as_matrix()
    heart = (body - rng.uniform(-6, 6, 3)) @ pose / (rng.uniform(0.9, 1.08) * rng.uniform(0.95, 1.05, 3))
    body, heart = (np.moveaxis(points, -1, 0).astype(np.float32, order="C") for points in (body, heart))

    blood = rng.uniform(240, 420)
    image = _chest(rng, body, heart, blood)
    label = np.zeros(shape, np.int16)
    for value, start, end, radii in _HEART:
        if value != LEFT_VENTRICLE:  # the cavity moves and grows with its wall
            shift, size = rng.uniform(-2.5, 2.5, 3), rng.uniform(0.92, 1.08, 3)
        part = _inside(heart, start + shift, end + shift, size * radii)
        label[part] = value
        image[part] = rng.uniform(60, 120) if value == MYOCARDIUM else blood * rng.uniform(0.75, 1.25)
    image = ndimage.gaussian_filter(image, 0.5) + rng.normal(0, rng.uniform(12, 30), shape)
    return image.clip(-1024).round().astype(np.int16), label, affine


def _chest(rng: np.random.Generator, body: np.ndarray, heart: np.ndarray, blood: float) -> np.ndarray:
    """Everything that is not labelled."""
    image = np.full(body.shape[1:], -1000.0)
    low, high = np.array([0, 0, -200]), np.array([0, 0, 200])
    for points, start, end, radii, hounsfield in (
        (body, low, high, (125, 82, 82), -100),  # fat under the skin
        (body, low, high, (115, 74, 74), 45),  # chest wall
        (body, low, high, (102, 62, 62), rng.uniform(-880, -720)),  # lungs
        (body, low, high, (24, 68, 68), -60),  # mediastinum
        (body, (35, 0, -85), (10, 0, -90), (60, 55, 38), rng.uniform(60, 120)),  # liver, as grey as myocardium
        (heart, (12, 0, -8), (-16, 4, -14), (52, 50, 46), -90),  # fat around the heart
        (body, (0, -72, -200), (0, -72, 200), (17, 15, 15), rng.uniform(250, 500)),  # spine
        (body, (0, 68, -30), (0, 66, 200), (14, 6, 6), rng.uniform(300, 600)),  # sternum
        (body, (-24, -58, -200), (-30, -54, 200), (11, 11, 11), blood),  # descending aorta
        (heart, (40, -8, 15), (40, -6, 200), (8, 8, 8), blood * rng.uniform(0.7, 1.3)),  # superior vena cava
    ):
        image[_inside(points, start, end, radii)] = hounsfield
    for side in (-1, 1, -1, 1):  # vessels in the lungs
        start, end = rng.uniform((45, -45, -10), (85, -15, 60), (2, 3)) * (side, 1, 1)
        image[_inside(body, start, end, rng.uniform(4, 6))] = blood
    return image


def _inside(points: np.ndarray, start: ArrayLike, end: ArrayLike, radii: ArrayLike) -> np.ndarray:
    """Which points (3, x, y, z) an ellipsoid covers on its way from `start` to `end`."""
    origin, tip, scale = np.array(np.broadcast_arrays(start, end, radii), np.float32)
    axis = (tip - origin) / scale
    offsets = [(points[i] - origin[i]) / scale[i] for i in range(3)]
    along = (sum(offsets[i] * axis[i] for i in range(3)) / (axis @ axis)).clip(0, 1)
    return np.less_equal(sum((offsets[i] - along * axis[i]) ** 2 for i in range(3)), 1)


def _warp(rng: np.random.Generator, shape: np.ndarray) -> np.ndarray:
    """A smooth displacement of a few millimetres, so that no outline is a true ellipse."""
    waves = [np.cos(np.outer(np.linspace(0, np.pi, size), np.arange(1, 4))) for size in shape]
    return np.einsum("xi,yj,zk,ijkc->xyzc", *waves, rng.normal(0, 1, (3, 3, 3, 3)), optimize=True)

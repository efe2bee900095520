"""From DICOM's coordinates in the patient to the slices of an image."""

from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from monai_convformer.data.files.scan import LPS_TO_RAS, Scan
from monai_convformer.utils.errors import UserError

TOLERANCE = 0.25  # of a voxel


class Slices:
    """An image as the slices that were acquired, which those of an uneven series were before it was interpolated."""

    def __init__(self, image: Scan, source: Path) -> None:
        affine = image.slice_affine if image.is_picture else image.affine if image.oriented else None
        if affine is None:
            raise UserError(f"{source}: cannot be laid on {image.source}, which states no position in the patient.")
        self.image, self.source, self.from_patient = image, source, np.linalg.solve(affine, LPS_TO_RAS)
        extent = (*(image.shape[::-1] if image.is_picture else image.shape), 1)[:3]
        self.shape = (*extent[:2], len(image.slice_positions) or extent[2])

    def indices(self, points: np.ndarray) -> np.ndarray:
        """Where (n, 3) points in millimetres lie among the voxels of `shape`."""
        found = apply_affine(self.from_patient, points)
        if positions := self.image.slice_positions:
            within = found[:, 2].clip(positions[0], positions[-1])
            found[:, 2] += np.interp(within, positions, range(len(positions))) - within
        return found

    def on_image(self, mask: np.ndarray) -> np.ndarray:
        if positions := self.image.slice_positions:
            nearest = np.interp(range(self.image.shape[2]), positions, range(len(positions)))
            return mask[..., np.rint(nearest).astype(int)]
        return mask[..., 0].T if self.image.is_picture else mask.reshape(self.image.shape)

    def elsewhere(self) -> UserError:
        return UserError(
            f"{self.source}: does not lie on the slices of {self.image.source}. Give the series that it was drawn on."
        )

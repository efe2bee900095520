"""Millimetres for pictures whose files do not state them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from monai_convformer.data.files.scan import Scan, dimensions
from monai_convformer.utils.errors import UserError


def with_spacing(scan: Scan, given: Sequence[float] | None, default: Sequence[float] | None = None) -> Scan:
    """A picture with a distance between its rows and its columns, or one for both.

    A file's own spacing stays: `default` yields to it, and `given` must agree with it.
    """
    spacing = given or default
    if spacing and scan.is_picture and scan.unit == "pixel":
        # The unit of a pixel that is not square is its shorter side.
        steps = spacing if len(spacing) == 2 else np.multiply(scan.spacing, spacing)
        return replace(scan, affine=np.diag([*steps, 1.0, 1.0]), unit="mm")
    if given and len(scan.shape) == 3:
        raise UserError(f"{scan.source}: is a volume, and only a picture can be given a pixel spacing.")
    if given and not (scan.unit == "mm" and np.allclose(scan.spacing, given, rtol=0.01, atol=0)):
        raise UserError(
            f"{scan.source}: has a spacing of its own, {dimensions(scan.spacing)}, and was given "
            f"{dimensions(tuple(given))}. Give none, or correct the file."
        )
    return scan

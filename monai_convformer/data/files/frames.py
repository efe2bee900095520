"""Scans over time, such as cine MRI and ultrasound loops, which are segmented frame by frame."""

from dataclasses import replace

from monai_convformer.data.files.scan import Scan


def split_frames(scan: Scan, channels: int = 1) -> list[Scan]:
    """The ordinary scans that `scan` holds for a model of `channels`, as views. Most scans hold only themselves.

    A NIfTI header does not tell time from contrasts, so a volume's fourth axis is channels for a model that takes
    just that many. The masks of the frames, stacked, are what `write_mask` takes for `scan`.
    """
    if scan.frames == 1 or (not scan.is_picture and len(scan.array) == channels):
        return [scan]
    return [replace(scan, array=scan.array[index :: scan.frames], frames=1) for index in range(scan.frames)]

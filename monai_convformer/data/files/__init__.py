"""Reading scans and labels in the forms that users bring, and writing masks that overlay them."""

from monai_convformer.data.files.conform import conform, is_hounsfield
from monai_convformer.data.files.content import content_digest
from monai_convformer.data.files.frames import split_frames
from monai_convformer.data.files.labels import Labels, read_labels, to_classes
from monai_convformer.data.files.names import is_dicom_file, is_image_file, split_suffix
from monai_convformer.data.files.read import is_dicom_series, read_scan
from monai_convformer.data.files.scan import Scan
from monai_convformer.data.files.write import mask_suffix, write_mask

__all__ = [
    "Labels",
    "Scan",
    "conform",
    "content_digest",
    "is_dicom_file",
    "is_dicom_series",
    "is_hounsfield",
    "is_image_file",
    "mask_suffix",
    "read_labels",
    "read_scan",
    "split_frames",
    "split_suffix",
    "to_classes",
    "write_mask",
]

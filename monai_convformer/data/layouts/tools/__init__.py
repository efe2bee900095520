"""The layouts of particular tools. Each reader claims its own files of a folder, and the rest pair by their names."""

from monai_convformer.data.layouts.tools import bids, coco, dicom, labelme, voc

EXPORTS = (labelme.exported, voc.exported, bids.derived)  # whose labels are images
DRAWINGS = (dicom.annotated, labelme.annotated, coco.annotated)  # whose labels are shapes

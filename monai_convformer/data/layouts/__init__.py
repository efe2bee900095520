"""Finding a dataset's cases from the names of its files, as it was downloaded."""

from monai_convformer.data.layouts.find import find_dataset
from monai_convformer.data.layouts.records import Case, Listing

__all__ = ["Case", "Listing", "find_dataset"]

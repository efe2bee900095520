"""A trained model as a Python function."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from monai_convformer.data.files.arrays import array_scan
from monai_convformer.data.transforms import stored_values
from monai_convformer.trained.locations import OWN_BUNDLE
from monai_convformer.utils.errors import UserError, user_error
from monai_convformer.utils.storage import read_json
from monai_convformer.workflows.infer.ensemble import Averager, Ensemble, parts
from monai_convformer.workflows.infer.evaluator import predict
from monai_convformer.workflows.options import predict_options


class Segmenter:
    """The transforms, networks and inferer of `inference.json`, without its folders.

    An image is a file, a DICOM series' folder, a list with a file per channel, or an array. An array's `geometry` is
    its `affine`, or its `spacing` and `axes`, and its `channel_axis` where the shape leaves that open.
    """

    def __init__(self, model: str | Path | Sequence[str | Path], **options: Any) -> None:
        trained = Ensemble(predict_options(model=model).model, OWN_BUNDLE)
        config = read_json(OWN_BUNDLE / "configs/inference.json") | options
        config["model"] = [member.folder for member in trained.members]
        config["preprocessing"] = trained.record.preprocessing or config["preprocessing"]
        self.task = trained.task
        with _unwrapped():
            self.preprocessing, self.network, self.inferer, self.postprocessing = parts(
                config, ("preprocessing", "network", "inferer", "postprocessing")
            )
            self.averager = Averager(trained, amp=True, config=config)

    def __call__(self, image: Any, **geometry: Any) -> np.ndarray:
        """The mask, in the dataset's own label values."""
        return stored_values(self.postprocessing(self._predicted(image, geometry))["pred"][0], self.task)

    def probabilities(self, image: Any, **geometry: Any) -> np.ndarray:
        """(classes, *the mask's shape), in the order of `task.labels`."""
        case = self._predicted(image, geometry)
        return case["grid"].probabilities_to_scan(case["pred"])

    def _predicted(self, image: Any, geometry: dict[str, Any]) -> dict[str, Any]:
        items = image if isinstance(image, list | tuple) and image else [image]
        if not all(isinstance(item, str | os.PathLike) for item in items):
            image = array_scan(image, self.task.image_dims, self.task.channels, self.task.oriented, **geometry)
        elif geometry:
            raise UserError(f"{' and '.join(geometry)} can be given only with an array. A file has its own.")
        with _unwrapped():
            case = self.preprocessing({"image": image})
            logits = predict([case["image"]], self.network, self.inferer, amp=True)
            return case | {"pred": self.averager([case], logits)[0]}


@contextmanager
def _unwrapped() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if mistake := user_error(error):
            raise mistake from None
        raise

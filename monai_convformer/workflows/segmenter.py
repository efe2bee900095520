"""A trained model as a Python function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from monai.bundle import ConfigParser

from ..data.transforms import stored_values
from ..errors import user_error
from .evaluator import predict
from .locations import OWN_BUNDLE
from .model import TrainedModel


class Segmenter:
    """The transforms, network and inferer of `inference.json`, without its folders."""

    def __init__(self, model: str | Path, device: str | None = None) -> None:
        trained = TrainedModel(model)
        parser = ConfigParser()
        parser.read_config(OWN_BUNDLE / "configs/inference.json")
        parser.update({"model": trained.folder, "device": device})
        parser["preprocessing"] = trained.record.preprocessing or parser["preprocessing"]
        self.task = trained.task
        with _unwrapped():
            self.preprocessing, self.network, self.inferer, self.postprocessing = map(
                parser.get_parsed_content, ("preprocessing", "network", "inferer", "postprocessing")
            )

    def __call__(self, image: str | Path | Sequence[str | Path]) -> np.ndarray:
        """The mask of a file, a DICOM series' folder or one file per channel, in the dataset's own label values."""
        with _unwrapped():
            case = self.preprocessing({"image": image})
        case["pred"] = predict(case["image"], self.network, self.inferer, amp=True)
        return stored_values(self.postprocessing(case)["pred"][0], self.task)


@contextmanager
def _unwrapped() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if mistake := user_error(error):
            raise mistake from None
        raise

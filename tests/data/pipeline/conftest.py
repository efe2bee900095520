import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import Compose
from PIL import Image

from monai_convformer.data.layouts import Listing
from monai_convformer.data.planning import Budget, plan
from monai_convformer.data.survey import Channel, Facts, Structure
from monai_convformer.data.transforms import LoadScand, NormalizeByRuled, ToScanGridd, ToWorkingGridd


class Make:
    """Builders of the made-up facts, tasks and files that these tests share."""

    @staticmethod
    def facts(shape, spacing=None, centres=None, thickness=12.0, names=None, channels=1, hounsfield=False, **others):
        """A case's facts, with a structure at each of `centres`, by value. Without a spacing it is a picture."""
        sizes = dict.fromkeys(("voxels", "piece", "enclosed"), 500) | {"small_side": None}
        structures = {
            value: Structure(name=(names or {}).get(value), centre=centre, thickness=[thickness] * len(shape), **sizes)
            for value, centre in ({1: [0.5] * len(shape)} if centres is None else centres).items()
        }
        usual = {"picture": spacing is None, "oriented": spacing is not None, "blank": False, "frame": 0, "rim": None}
        usual |= {
            "intensities": [Channel(mean=0, spread=1, hounsfield=hounsfield, has_air=hounsfield, foreground=(100, 300))]
            * channels
        }
        usual |= {"pixels": "", "sketch": "", "masks": ""}
        return Facts(shape=shape, spacing=spacing or [1, 1], structures=structures, **usual | others)

    @staticmethod
    def task(facts, listing=None, steps=None, **choices):
        usual = {"name": "made", "preset": "tiny", "validation_fraction": 0.2}
        return plan(
            usual | choices,
            Listing(Path("data"), "folders", (), **listing or {}),
            facts,
            "task.json",
            Budget(torch.device("cpu"), steps),
        )

    @staticmethod
    def preprocessing(task):
        return Compose([LoadScand(task), ToWorkingGridd(task), NormalizeByRuled(task)])

    @staticmethod
    def threshold(sample, score):
        """The mask on the scan's grid of a stand-in network, whose foreground is where `score` is positive."""
        return ToScanGridd()(sample | {"pred": torch.stack([-score, score])})["pred"][0].numpy()

    @staticmethod
    def file(path, content, spacing=(1, 1, 1), affine=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif path.suffix in (".png", ".tif"):
            Image.fromarray(content).save(path)
        else:
            nib.save(nib.Nifti1Image(content, np.diag([*spacing, 1.0]) if affine is None else affine), path)
        return path


@pytest.fixture(scope="session")
def make():
    return Make

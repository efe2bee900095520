"""One training step and what goes into it. This needs only torch and MONAI."""

from .augmentation import RandBatchAffined, RandBatchIntensityd
from .average import WeightAverage
from .loss import DeepDiceCELoss
from .optimizers import make_optimizer
from .step import TrainingStep

__all__ = [
    "DeepDiceCELoss",
    "RandBatchAffined",
    "RandBatchIntensityd",
    "TrainingStep",
    "WeightAverage",
    "make_optimizer",
]

"""One training step and what goes into it. This needs only torch and MONAI."""

from monai_convformer.training.augmentation import RandBatchAffined, RandBatchIntensityd
from monai_convformer.training.average import WeightAverage
from monai_convformer.training.loss import DeepDiceCELoss
from monai_convformer.training.optimizers import make_optimizer
from monai_convformer.training.samples import BatchTransform
from monai_convformer.training.step import TrainingStep

__all__ = [
    "BatchTransform",
    "DeepDiceCELoss",
    "RandBatchAffined",
    "RandBatchIntensityd",
    "TrainingStep",
    "WeightAverage",
    "make_optimizer",
]

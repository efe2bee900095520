"""The parts that the bundle's configs wire together."""

from monai_convformer.trained.model import TrainedModel, adopt_preprocessing, build_network
from monai_convformer.utils.distributed import join_ranks, leave_ranks
from monai_convformer.workflows.config import prepare
from monai_convformer.workflows.infer.ensemble import Averager, Ensemble
from monai_convformer.workflows.infer.evaluator import CaseEvaluator, Cases, MeanCaseDice, case_loader
from monai_convformer.workflows.infer.inferer import WindowInferer
from monai_convformer.workflows.infer.masks import MaskWriter
from monai_convformer.workflows.infer.predictor import Segmenter
from monai_convformer.workflows.infer.scores import ScoreWriter, held_out_cases
from monai_convformer.workflows.options import PredictOptions, TrainOptions, predict_options, train_options
from monai_convformer.workflows.train.components import ComponentChoice
from monai_convformer.workflows.train.progress import CaseProgress, TrainingProgress
from monai_convformer.workflows.train.run import Run
from monai_convformer.workflows.train.saver import RunSaver
from monai_convformer.workflows.train.trainer import BudgetTrainer, PolySchedule, shield_worker

__all__ = [
    "Averager",
    "BudgetTrainer",
    "CaseEvaluator",
    "CaseProgress",
    "Cases",
    "ComponentChoice",
    "Ensemble",
    "MaskWriter",
    "MeanCaseDice",
    "PolySchedule",
    "PredictOptions",
    "Run",
    "RunSaver",
    "ScoreWriter",
    "Segmenter",
    "TrainOptions",
    "TrainedModel",
    "TrainingProgress",
    "WindowInferer",
    "adopt_preprocessing",
    "build_network",
    "case_loader",
    "held_out_cases",
    "join_ranks",
    "leave_ranks",
    "predict_options",
    "prepare",
    "shield_worker",
    "train_options",
]

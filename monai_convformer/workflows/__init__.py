"""The parts that the bundle's configs wire together."""

from ..distributed import join_ranks, leave_ranks
from .bundle_runner import prepare
from .component_choice import ComponentChoice
from .ensemble import Averager, Ensemble
from .evaluator import CaseEvaluator, Cases, MeanCaseDice, case_loader
from .inferer import WindowInferer
from .model import TrainedModel, adopt_preprocessing, build_network
from .options import PredictOptions, TrainOptions, predict_options, train_options
from .predictions import MaskWriter
from .progress import CaseProgress, TrainingProgress
from .run import Run
from .saver import RunSaver
from .scoring import ScoreWriter, held_out_cases
from .segmenter import Segmenter
from .trainer import BudgetTrainer, PolySchedule, shield_worker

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

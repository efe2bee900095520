"""The parts that the bundle's configs wire together. Configs name them here, and by no deeper path."""

from monai_convformer.data.cache import CachedCases
from monai_convformer.data.components import KeepLargestd
from monai_convformer.data.patches import Patches, StepBatches
from monai_convformer.data.scope import RefuseOutOfScoped
from monai_convformer.data.transforms import LoadScand, NormalizeByRuled, ToScanGridd, ToWorkingGridd
from monai_convformer.networks.peers import PlannedDynUNet, PlannedSegResNet, PlannedSwinUNETR
from monai_convformer.options import EvaluateOptions, PredictOptions, TrainOptions, predict_options, train_options
from monai_convformer.trained.model import TrainedModel, build_network
from monai_convformer.training import (
    BatchTransform,
    DeepDiceCELoss,
    RandBatchAffined,
    RandBatchIntensityd,
    WeightAverage,
    make_optimizer,
)
from monai_convformer.utils.distributed import join_ranks, leave_ranks
from monai_convformer.workflows.config import Config, prepare
from monai_convformer.workflows.dataset import held_out_cases
from monai_convformer.workflows.infer.evaluator import CaseEvaluator, CaseProgress, Cases, MeanCaseDice, case_loader
from monai_convformer.workflows.infer.inferer import WindowInferer
from monai_convformer.workflows.infer.masks import MaskWriter
from monai_convformer.workflows.infer.monai_label import ForMonaiLabeld
from monai_convformer.workflows.infer.predictor import Predictor, other_members
from monai_convformer.workflows.infer.scores import ScoreWriter
from monai_convformer.workflows.infer.workers import share_out
from monai_convformer.workflows.train.components import ComponentChoice
from monai_convformer.workflows.train.progress import TrainingProgress
from monai_convformer.workflows.train.report import TrainingReport
from monai_convformer.workflows.train.rounds import Round
from monai_convformer.workflows.train.run import Run
from monai_convformer.workflows.train.saver import RunSaver
from monai_convformer.workflows.train.trainer import BudgetTrainer, PolySchedule, shield_worker

Ensemble = TrainedModel  # as stored runs name it, whose configs MONAI Label and the exports read without `prepare`

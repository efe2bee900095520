"""Our MONAI Label app: the stock bundle tasks, with our predictor, the earlier weights, and a choice of scan."""

import logging
import random
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from monai.utils import ensure_tuple
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.tasks.activelearning.first import First
from monailabel.tasks.activelearning.random import Random
from monailabel.tasks.infer.bundle import BundleInferTask
from monailabel.tasks.train.bundle import BundleTrainTask
from monailabel.transform.post import Restored
from monailabel.utils.others.generic import name_to_device

from monai_convformer import __version__
from monai_convformer.label.guards import Guards, any_scan, served_bundle
from monai_convformer.label.uncertainty import uncertainty
from monai_convformer.trained.locations import WEIGHTS
from monai_convformer.trained.model import TrainedModel
from monai_convformer.utils.errors import UserError
from monai_convformer.workflows import ForMonaiLabeld, Predictor
from monai_convformer.workflows.train.round_status import ROUNDS, round_numbers

logger = logging.getLogger(__name__)

SCORING_SECONDS = 20  # in one request, since somebody is waiting for it


def weights_on_offer(bundle: Path) -> list[str]:
    """The current weights, then each round's from the newest, finished or not, as paths from `models/`."""
    rounds = (ROUNDS / str(number) / WEIGHTS for number in reversed(round_numbers(bundle)))
    return [WEIGHTS.name, *(f"../{path.as_posix()}" for path in rounds if (bundle / path).is_file())]


def asked_weights(request: dict[str, Any], bundle: Path) -> str:
    """Others than those on offer are refused: MONAI Label would quietly take the current ones."""
    offered, asked = weights_on_offer(bundle), ensure_tuple(request.get("model_filename", WEIGHTS.name))[0]
    if asked not in offered:
        raise UserError(f"model_filename: {asked} is not one of {', '.join(offered)}.")
    return asked


class Segmentation(BundleInferTask):
    """MONAI Label writes the result, and a `Predictor` does the rest."""

    def __init__(self, bundle: Path, conf: dict[str, str]) -> None:
        super().__init__(str(bundle), conf, type="segmentation")
        self.bundle, task = bundle, TrainedModel(bundle).task
        self.labels = {name: index for index, name in enumerate(task.class_names) if index}
        self.dimension = task.image_dims  # the metadata has the network's, which may take a volume by slices
        self.conf = conf
        self._loaded = lru_cache(maxsize=1)(lambda _, **options: Predictor.load(bundle, **options))

    def config(self) -> dict[str, Any]:
        return super().config() | {"model_filename": weights_on_offer(self.bundle), "any_scan": any_scan({}, self.conf)}

    def pre_transforms(self, data: Any = None) -> list:
        return []

    def run_inferer(self, data: dict[str, Any], convert_to_batch: bool = True, device: str = "cuda") -> dict[str, Any]:
        predictor = self._predictor(data, device)
        case = predictor.finish(predictor.case(data["image"]))
        return data | case | {"pred": case["mask"][None]}

    def post_transforms(self, data: Any = None) -> list:
        return [ForMonaiLabeld(), Restored(keys="pred", ref_image="image")]

    def uncertainty(self, image: str) -> float:
        predictor = self._predictor({}, name_to_device(None))
        return uncertainty(predictor.space.activate(predictor.case(image)["logits"]))

    def _predictor(self, request: dict[str, Any], device: str) -> Predictor:
        weights = self.bundle / WEIGHTS.parent / asked_weights(request, self.bundle)
        options = {"model": weights.resolve().parents[1], "device": device, "any_scan": any_scan(request, self.conf)}
        return self._loaded(weights.stat().st_mtime_ns, **options)


class FineTuning(BundleTrainTask):
    def config(self) -> dict[str, Any]:
        """Without the options that would fail: a round always starts from weights, and MLflow is not installed."""
        stock = super().config()
        options = {name: stock[name] for name in ("device", "max_epochs", "val_split", "multi_gpu", "gpus")}
        return options | {"model_filename": weights_on_offer(Path(self.bundle_path))}

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> Any:
        asked_weights(request, Path(self.bundle_path))
        return super().__call__(request, datastore)


class MostUncertain(Strategy):
    """Each request scores more of the unlabelled scans. A scan that was skipped waits until all have been offered."""

    def __init__(self, model: Segmentation) -> None:
        super().__init__("The scan that the model is least sure of")
        self.model = model
        self.scores: dict[str, float] = {}
        self.offered: set[str] = set()
        self.weights_time = 0

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any] | None:
        if (weights_time := (self.model.bundle / WEIGHTS).stat().st_mtime_ns) != self.weights_time:
            self.scores, self.weights_time = {}, weights_time
        unlabelled = set(datastore.get_unlabeled_images())
        if not unlabelled:
            return None
        if unlabelled <= self.offered:
            self.offered.clear()
        waiting = unlabelled - self.offered
        self._score([*waiting - self.scores.keys()], datastore)
        scored = sorted(waiting & self.scores.keys())
        chosen = max(scored, key=self.scores.__getitem__)
        self.offered.add(chosen)
        return {"id": chosen, "uncertainty": self.scores[chosen], "scored": len(scored), "waiting": len(waiting)}

    def _score(self, images: list[str], datastore: Datastore) -> None:
        deadline = time.monotonic() + SCORING_SECONDS
        for image in random.sample(images, len(images)):
            try:
                self.scores[image] = self.model.uncertainty(datastore.get_image_uri(image))
            except UserError as error:
                logger.warning(error)
                self.scores[image] = -1  # offered last
            if time.monotonic() > deadline:
                break


class ConvFormerApp(Guards, MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self.segmentation = Segmentation(served_bundle(app_dir, conf), conf)
        super().__init__(app_dir, studies, conf, "ConvFormer", self.segmentation.description, __version__)

    def init_infers(self) -> dict[str, Segmentation]:
        return {self.bundle.name: self.segmentation}

    def init_trainers(self) -> dict[str, FineTuning]:
        return {self.bundle.name: FineTuning(str(self.bundle), self.conf)}

    def init_strategies(self) -> dict[str, Strategy]:
        return {"uncertain": MostUncertain(self.segmentation), "random": Random(), "first": First()}

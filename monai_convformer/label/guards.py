"""What both apps add to MONAI Label's: studies that lose no label, any file name, and a round's progress."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from monailabel.utils.async_tasks.utils import processes
from monailabel.utils.others.generic import strtobool

from monai_convformer.label.studies import Studies
from monai_convformer.trained.model import TrainedModel
from monai_convformer.utils.errors import UserError
from monai_convformer.workflows.train.round_status import train_stats


def served_bundle(app_dir: str, conf: dict[str, str]) -> Path:
    return Path(app_dir, "model", conf["models"])


def any_scan(request: dict[str, Any], conf: dict[str, str]) -> bool:
    """The request's choice, or else the server's."""
    return strtobool(str(request.get("any_scan", conf.get("any_scan", False))))


class Guards:
    """Goes before `MONAILabelApp` among the bases. MONAI Label takes any class with that base for the app itself."""

    app_dir: str
    studies: str
    conf: dict[str, str]
    _trainers: dict[str, Any]
    _datastore: Studies

    @property
    def bundle(self) -> Path:
        return served_bundle(self.app_dir, self.conf)

    def init_datastore(self) -> Studies:
        return Studies(self.studies, TrainedModel(self.bundle).task)

    def info(self) -> dict[str, Any]:
        stats = train_stats(self.bundle, is_running=bool(processes("train")))
        return super().info() | {"train_stats": {self.bundle.name: stats}}  # type: ignore[misc]

    def train(self, request: dict[str, Any]) -> dict[str, Any]:
        if request.get("model") not in self._trainers:
            raise UserError(f"There is no model {request.get('model')} here, only {self.bundle.name}.")
        if not request.get("pretrained", True):
            raise UserError("pretrained: a model is only fine-tuned here. Train a new one with `convformer train`.")
        task = self._trainers[request["model"]]
        task.bundle_config = task._load_bundle_config(task.bundle_path, task.bundle_config_path)  # a request edits it
        task(dict(request), SimpleNamespace(datalist=self._datastore.labelled_uris))
        return train_stats(self.bundle, is_running=False)

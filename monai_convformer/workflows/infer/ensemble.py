"""Several trained models as one, by the mean of their probabilities."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from monai.utils import ensure_tuple
from torch import Tensor

from monai_convformer.trained.model import TrainedModel
from monai_convformer.utils.errors import UserError
from monai_convformer.workflows.config import running_workflow
from monai_convformer.workflows.infer.evaluator import predict

SHARED = ("labels", "image_dims", "channels", "channel_names")  # grids, windows and networks may differ


class Ensemble(TrainedModel):
    """The first of one or several models, which gives the working grid, with all of them as its `members`."""

    def __init__(self, model: str | Path | Sequence[str | Path] | None, bundle_root: str | Path = ".") -> None:
        first, *others = ensure_tuple(model)
        super().__init__(first, bundle_root)
        self.others = [*map(TrainedModel, others)]
        for other in self.others:
            for key in SHARED:
                ours, theirs = (str(getattr(member.task, key)) for member in (self, other))
                if ours != theirs:  # as text, since the order of the classes counts
                    raise UserError(
                        f"The models of an ensemble must have the same {key}, "
                        f"but {self.folder} has {ours} and {other.folder} has {theirs}."
                    )
            if other.record.preprocessing != self.record.preprocessing:
                raise UserError(f"{self.folder} and {other.folder} differ in preprocessing, so they are no ensemble.")


class Averager:
    """Joins the first model's logits with those of the others, each of which `config` builds as it would alone."""

    def __init__(self, model: TrainedModel, amp: bool, config: Mapping[str, Any] | None = None) -> None:
        workflow = running_workflow()
        config = config or (workflow.parser.get() if workflow else {})
        self.amp, self.others = amp, [parts({**config, "model": other.folder}) for other in model.others]

    def __call__(self, cases: Sequence[Mapping[str, Any]], logits: Sequence[Tensor]) -> Sequence[Tensor]:
        """The logarithms of the mean probabilities, on the cases' working grids."""
        if not self.others:
            return logits
        totals = [one.float().log_softmax(0) for one in logits]
        for preprocessing, network, inferer in self.others:
            samples = [preprocessing({"image": case["scan"]}) for case in cases]
            alike = groupby((sample["image"] for sample in samples), lambda image: image.shape)
            theirs = (one for _, images in alike for one in predict([*images], network, inferer, self.amp))
            for total, case, sample, one in zip(totals, cases, samples, theirs, strict=True):
                moved = sample["grid"].logits_to_grid(one, case["grid"]).to(total.device)
                torch.logaddexp(total, moved.log_softmax(0), out=total)
        return [total.log_softmax(0) for total in totals]


def parts(config: dict[str, Any], names: Sequence[str] = ("preprocessing", "network", "inferer")) -> list[Any]:
    return [*map(ConfigParser(config).get_parsed_content, names)]

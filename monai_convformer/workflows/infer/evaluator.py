"""The engine that validates, evaluates and predicts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.data import Dataset
from monai.engines import SupervisedEvaluator
from monai.networks import eval_mode
from monai.utils import ensure_tuple
from torch import Tensor, nn
from torch.utils.data import DataLoader

from monai_convformer.data.batches import batches
from monai_convformer.data.components import best_classes
from monai_convformer.metrics import dice_per_class
from monai_convformer.training.memory import keep_freed_memory
from monai_convformer.training.precision import autocast, half_type
from monai_convformer.utils.distributed import from_all_ranks, rank, world_size
from monai_convformer.utils.errors import is_out_of_memory, root_cause, user_error
from monai_convformer.workflows.infer.inferer import voxels_at_once
from monai_convformer.workflows.options import refuse_lone_rank


@contextmanager
def noting_error(case: dict[str, Any], source: object) -> Iterator[None]:
    """A bad file must not stop the others: its problem is kept in the case, as `error`."""
    try:
        yield
    except Exception as error:
        cause = root_cause(error)
        reason = "there is too little memory for it" if is_out_of_memory(cause) else repr(cause)
        case["error"] = str(user_error(error) or f"{source}: {reason}.")


class Cases(Dataset):
    """A dataset whose unreadable cases come back with an `error`."""

    def _transform(self, index: int) -> Any:
        case = dict(self.data[index])
        with noting_error(case, ensure_tuple(case["image"])[0]):
            return super()._transform(index)
        return case


def case_loader(dataset: Sequence, num_workers: int = 0, **kwargs: Any) -> DataLoader:
    """This rank's cases, one by one. No case is repeated to even the ranks out."""
    refuse_lone_rank()
    share = range(rank(), len(dataset), world_size())
    return DataLoader(dataset, None, sampler=share, num_workers=num_workers, collate_fn=dict, **kwargs)  # type: ignore[arg-type]


def predict(images: Sequence[Tensor], network: nn.Module, inferer: Callable, amp: bool) -> Sequence[Tensor]:
    """The logits of preprocessed images of one shape."""
    device = next(network.parameters()).device
    batch = torch.stack(tuple(images)) if len(images) > 1 else images[0][None]
    with eval_mode(network) if network.training else torch.no_grad(), autocast(half_type(device) if amp else None):
        return inferer(batch.to(device), network).unbind()


class CaseEvaluator(SupervisedEvaluator):
    """Its output is the case's dictionary, with `error` added, or else `pred` and the working grid's `logits`.

    An iteration is one case, but the network has seen a batch of small ones by then.
    """

    def __init__(self, postprocessing: Callable = dict, averager: Callable | None = None, **kwargs: Any) -> None:
        super().__init__(decollate=False, **kwargs)
        self.postprocessing, self.averager = postprocessing, averager

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        if self.state.device.type == "cpu":  # type: ignore[attr-defined]
            keep_freed_memory()
        if self.state.epoch_length:
            return super().run(global_epoch)
        self.state.epoch = global_epoch
        for event in (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED):
            self.fire_event(event)  # a rank without cases still takes part in gathering the results

    def _setup_dataloader_iter(self) -> None:
        self._dataloader_iter = self._with_logits(self.data_loader)

    def _with_logits(self, cases: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for batch in batches(cases, voxels_at_once(next(self.network.parameters()).device)):
            if len(batch) > 1:
                with suppress(Exception):  # each is then tried alone, and answers for itself
                    self._add_logits(batch)
            while batch:
                yield batch.pop(0)

    def _add_logits(self, cases: Sequence[dict[str, Any]]) -> None:
        logits = predict([case["image"] for case in cases], self.network, self.inferer, self.amp)
        for case, one in zip(cases, self.averager(cases, logits) if self.averager else logits, strict=True):
            case["logits"] = one

    def _iteration(self, engine: Engine, batchdata: dict[str, Any]) -> dict:
        if "error" in batchdata:
            return batchdata
        # A validation case has no scan, and nobody to read its error.
        with noting_error(batchdata, batchdata["scan"].source) if "scan" in batchdata else nullcontext():
            if "logits" not in batchdata:
                self._add_logits([batchdata])
            return self.postprocessing({**batchdata, "pred": batchdata["logits"]})
        return batchdata

    def _register_metrics(self, k_metric: dict, add_metrics: dict | None = None) -> None:
        """Without MONAI's comparison of the key metric, which needs a score even where there are no cases."""
        self.state.key_metric_name = next(iter(k_metric))
        for name, metric in (k_metric | (add_metrics or {})).items():
            metric.attach(self, name)


class MeanCaseDice:
    """Dice per case and foreground class on the working grid, averaged over all ranks' cases, then over classes."""

    def attach(self, engine: Engine, name: str) -> None:
        self.rows: list[np.ndarray] = []
        engine.add_event_handler(Events.EPOCH_STARTED, lambda _: self.rows.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: self._score(engine.state.output))
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._average, name)

    def _score(self, case: Mapping[str, Tensor]) -> None:
        self.rows.append(dice_per_class(best_classes(case["pred"]), case["label"][0], len(case["pred"]) - 1))

    def _average(self, engine: Engine, name: str) -> None:
        scores = np.ma.masked_invalid(from_all_ranks(self.rows))
        engine.state.metrics.pop(name, None)
        if scores.count():
            engine.state.metrics[name] = float(scores.mean(axis=0).mean())

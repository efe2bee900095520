"""The engine that validates, evaluates and predicts."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from monai.data import Dataset, MetaTensor
from monai.engines import IterationEvents, SupervisedEvaluator
from monai.utils import ensure_tuple
from torch.utils.data import DataLoader

from monai_convformer.data.batches import batches
from monai_convformer.data.task import Task
from monai_convformer.utils.distributed import from_all_ranks, rank, refuse_lone_rank, world_size
from monai_convformer.utils.errors import is_out_of_memory, root_cause, user_error
from monai_convformer.utils.progress import progress_bar
from monai_convformer.workflows.infer.inferer import voxels_at_once
from monai_convformer.workflows.infer.predictor import Case, Predictor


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


class CaseEvaluator(SupervisedEvaluator):
    """Runs a `Predictor` over cases. An iteration is one case, but the network has seen a batch of small ones by then.

    As MONAI's parts expect, the output is a list with a dictionary, which has `image`, `pred` and any `label`. It also
    has the `mask` and its `reference`, which post-processing leaves alone. A case that failed has an `error` instead.
    Of a scan over time, it has what `Predictor.finish_loop` keeps.
    """

    def __init__(
        self,
        task: Task,
        preprocessing: Callable | None = None,
        postprocessing: Callable | None = None,
        others: Sequence[Predictor] = (),
        screen: Callable = dict,
        **kwargs: Any,
    ) -> None:
        super().__init__(decollate=False, **kwargs)
        self.predictor = Predictor(
            task, self.network, self.inferer, preprocessing, postprocessing, others, self.amp, screen
        )
        self.add_event_handler(Events.EPOCH_STARTED, lambda: self.set_data(self._with_logits(self.data_loader)))

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        if self.state.epoch_length:
            return super().run(global_epoch)
        self.state.epoch = global_epoch
        # A rank without cases still takes part in gathering the others' results.
        epoch = [Events.EPOCH_STARTED, Events.EPOCH_COMPLETED] * (len(self.data_loader.dataset) > 0)  # type: ignore
        for event in (Events.STARTED, *epoch, Events.COMPLETED):
            self.fire_event(event)

    def outputs(self, cases: Iterable[Case]) -> Iterator[Case]:
        """What iterations would make of some preprocessed cases, without their handlers."""
        return (case for batch in self._with_logits(cases) for case in self._iteration(self, batch))

    def _with_logits(self, cases: Iterable[Case]) -> Iterator[list[Case]]:
        for batch in batches(cases, voxels_at_once(next(self.network.parameters()).device)):
            if len(batch) > 1:
                with suppress(Exception):  # each is then tried alone, and answers for itself
                    batch[:] = self.predictor.with_logits(batch)
            while batch:
                yield [batch.pop(0)]

    def _iteration(self, engine: Engine, batchdata: Any) -> Any:
        (case,) = batchdata
        if "error" in case:
            return batchdata
        # A validation case has no scan, and nobody to read its error.
        with noting_error(case, case["scan"].source) if "scan" in case else nullcontext():
            if "loop" in case:
                self.state.output = [self.predictor.finish_loop(case)]
            else:
                case = case if "logits" in case else self.predictor.with_logits([case])[0]
                self.state.output = [self.predictor.finish(_with_truth(case))]
            self.fire_event(IterationEvents.MODEL_COMPLETED)
            return self.state.output
        return [case]


def _with_truth(case: Case) -> Case:
    """A validation case comes with a `label`, and one to evaluate with a `reference` on its scan's grid."""
    if "reference" in case:
        return case | {"label": MetaTensor(case["reference"].copy(), affine=case["scan"].affine)}
    return case | {"reference": case["label"].numpy().copy()} if "label" in case else case


class MeanCaseDice:
    """Dice per case and foreground class, averaged over all ranks' cases, then over classes. NaN if no class occurs."""

    def attach(self, engine: Engine, name: str) -> None:
        self.rows: list[list[float]] = []
        engine.add_event_handler(Events.EPOCH_STARTED, lambda _: self.rows.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: self._score(*engine.state.output))
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._average, name)

    def _score(self, case: Case) -> None:
        space = case["label_space"]
        counts = space.counts(case["mask"], case["reference"][0], case.get("known", ()))
        dice = {name: tally.scores()["dice"] for name, tally in counts.items() if tally.status != "absent"}
        self.rows.append([dice.get(name, math.nan) for name in space.structures])

    def _average(self, engine: Engine, name: str) -> None:
        scores = np.ma.masked_invalid(from_all_ranks(self.rows))
        engine.state.metrics[name] = float(scores.mean(axis=0).mean()) if scores.count() else math.nan


class CaseProgress:
    def __init__(self, description: str) -> None:
        self.description = description

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._started)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda _: self.bar.update())
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda _: self.bar.close())

    def _started(self, engine: Engine) -> None:
        self.bar = progress_bar(total=engine.state.epoch_length, desc=self.description, unit="case", delay=2)

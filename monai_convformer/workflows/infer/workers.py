"""Many small cases on several cores. Most of their time goes to Python, which one process runs on one core."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from typing import Any

from torch.utils.data import DataLoader, Subset

from monai_convformer.data.parallel import cases_at_once
from monai_convformer.utils.distributed import world_size
from monai_convformer.utils.errors import UserError, first_line
from monai_convformer.utils.progress import progress_bar
from monai_convformer.workflows.infer.evaluator import CaseEvaluator, case_loader
from monai_convformer.workflows.infer.masks import WRITERS, MaskWriter
from monai_convformer.workflows.infer.predictor import Case

SHARE = 16  # cases that a worker takes at a time
SMALL_BYTES = 2**23  # of a scan and of its logits: a worker may hold a whole share of them


def share_out(evaluator: CaseEvaluator, masks: MaskWriter) -> None:
    """Have forked workers take the small cases from file to file. `evaluator`, and its handlers, get only the rest."""
    cases: Any = evaluator.data_loader.dataset  # type: ignore[union-attr]
    shares: Any = [range(first, min(first + SHARE, len(cases))) for first in range(1, len(cases), SHARE)]
    workers = min(cases_at_once(), len(shares))
    if workers < 2 or sys.platform != "linux" or world_size() > 1 or evaluator.state.device.type != "cpu":  # type: ignore[attr-defined]
        return
    masks.start()
    work = partial(_predict, evaluator, masks, cases)
    if not (done := work(range(1))):  # it also readies the kernels, once for all workers
        return
    # A loader's workers use one thread each, and end on Ctrl-C or once this process is gone.
    loader: DataLoader = DataLoader(
        shares, None, num_workers=workers, collate_fn=work, multiprocessing_context="fork", in_order=False
    )
    failure = None
    with progress_bar(total=len(cases), initial=1, desc="Predicting", unit="case", delay=2) as bar:
        try:
            for more in loader:
                done += more
                bar.update(len(more))
        except RuntimeError as error:  # a worker was killed. The others stop once nothing holds the traceback
            failure = first_line(error).rstrip(". ")
    if failure:
        raise UserError(f"{failure}. Run the command again for the masks that are missing.")
    masks.done += done
    written = {index for index, _ in done}
    rest = [place for place, case in enumerate(cases.data) if case["index"] not in written]
    evaluator.data_loader, evaluator.state.epoch_length = case_loader(Subset(cases, rest)), len(rest)  # type: ignore[arg-type]


def _predict(evaluator: CaseEvaluator, masks: MaskWriter, cases: Any, share: range) -> list[tuple[int, dict[str, Any]]]:
    """Up to the first case that is not small."""
    with ThreadPoolExecutor(WRITERS) as writers:
        return [*writers.map(masks.write, evaluator.outputs(takewhile(_is_small, (cases[place] for place in share))))]


def _is_small(case: Case) -> bool:
    if "error" in case:
        return True
    logits = 4 * len(case["label_space"]) * case["image"].shape[1:].numel()
    return max(case["loop" if "loop" in case else "scan"].array.nbytes, logits) <= SMALL_BYTES

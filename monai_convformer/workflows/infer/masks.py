"""Batch inference: which inputs are still to do, their masks and extras, `results.json` and `volumes.csv`."""

import json
import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from ignite.engine import Engine, Events

from monai_convformer import __version__
from monai_convformer.data.files import content_digest, mask_suffix
from monai_convformer.data.files.write import save_mask
from monai_convformer.data.inputs import Input, find_inputs
from monai_convformer.data.outputs import OutputFolder, written_by_us
from monai_convformer.options import PredictOptions
from monai_convformer.reports.tables import write_csv
from monai_convformer.trained.model import TrainedModel
from monai_convformer.utils.distributed import from_all_ranks, from_first_rank
from monai_convformer.utils.errors import MOST_SHOWN, UserError
from monai_convformer.utils.storage import digest, to_json
from monai_convformer.workflows.config import Config
from monai_convformer.workflows.infer.evaluator import noting_error
from monai_convformer.workflows.infer.extras import EXTRAS, SIZE_COLUMNS, STRUCTURES, sizes

logger = logging.getLogger(__name__)

RESULTS, VOLUMES = "results.json", "volumes.csv"
WRITERS = 4  # a small file takes longer to reach the disk than to make
MOST_WAITING, MOST_WAITING_BYTES = 32, 2**26  # cases not yet written: small ones come a batch at a time


class MaskWriter:
    """Lists the inputs that need a mask as `data` and, attached to the evaluator, writes their files.

    Threads write them while the next cases are computed.
    """

    def __init__(self, options: PredictOptions, model: TrainedModel, config: Config) -> None:
        self.given = options.input or ((options.dataset_dir,) if options.dataset_dir else ())
        self.task, self.folder = model.task, OutputFolder(options.output_dir)
        self.reading = {"by_frames": True, "pixel_spacing": options.pixel_spacing}
        self.wanted = [kind for kind in EXTRAS if getattr(options, kind)]
        if options.dicom_seg and not find_spec("highdicom"):
            raise UserError("--dicom_seg needs the highdicom package: pip install highdicom")
        for name in (RESULTS, VOLUMES):
            self.folder.refuse_foreign(name)
        self.inputs = self._inputs() if self.given else []  # MONAI's check of a bundle builds this without an input
        self.protected = {path.resolve() for item in self.inputs for path in item.images}
        settings = {key: value for key, value in config.plain().items() if key not in (*EXTRAS, "overwrite")}
        method = digest(__version__, model.digest, to_json(settings))
        recipe = {key: settings.get(key) for key in ("mirror", "keep_largest", "inferer", "postprocessing")}
        self.maker, self.overwrite = digest(model.digest, to_json(recipe)), options.overwrite
        self.model, self.removes_specks = model, options.keep_largest and model.largest_component
        self.outcomes, self.data = from_first_rank(lambda: self._pending(method))
        self.done: list[tuple[int, dict[str, Any]]] = []
        self.has_started = False
        self.writer = ThreadPoolExecutor(WRITERS)
        self.waiting: deque[tuple[Future, int]] = deque()

    def _inputs(self) -> list[Input]:
        """What this or an earlier command wrote among the inputs does not become one, unless it is named."""
        found = find_inputs(
            self.given, channels=self.task.channels, words=self.task.channel_names, exclude=self.folder.path
        )
        named = {path.resolve() for path in self.given}
        outputs = {path for path in written_by_us(item.images[0] for item in found) if path.resolve() not in named}
        if len(outputs) == len(found):
            raise UserError(f"--input: {self.given[0]} holds only this program's own outputs. Give the images.")
        return [item for item in found if item.images[0] not in outputs]

    def _pending(self, method: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        outcomes: list[dict[str, Any]] = []
        data: list[dict[str, Any]] = []
        for index, item in enumerate(self.inputs):
            outcomes.append(outcome := {"input": str(item.images[0])})
            with noting_error(outcome, item.images[0]):
                source = digest(str(item.images[0].resolve())), content_digest(item.images)
                job = digest(method, item.name, source[1])
                if finished := self._finished(job):
                    outcome |= finished
                else:
                    case = {"image": item.images, "name": item.name, "index": index, "job": job, "source": source}
                    data.append(case | self.reading)
        self._refuse_to_replace({case["name"] for case in data})
        if skipped := sum("output" in outcome for outcome in outcomes):
            logger.info(f"Skipping {skipped} inputs whose masks this model has already written.")
        return outcomes, data

    def _refuse_to_replace(self, names: set[str]) -> None:
        for path, note in self._earlier().items():
            if note["name"] in names and note.get("maker") != self.maker and not self.overwrite:
                raise UserError(
                    f"{path}: was made by another model or with other settings. "
                    "Use another --output_dir, or add --overwrite True."
                )

    def _earlier(self) -> dict[Path, dict[str, Any]]:
        """The masks that are in the folder, with what was noted of them."""
        noted = self.folder.latest_notes().items()
        return {self.folder.path / name: {"name": name.rpartition("_seg.")[0], **note} for name, note in noted}

    def _finished(self, job: str) -> dict[str, Any] | None:
        mask, note = self.folder.finished(job), self.folder.notes.get(job)
        if mask and note and all(self.folder.finished(job + kind) for kind in self.wanted if kind in note["suits"]):
            return {"output": str(mask.absolute())} | {key: note[key] for key in note.keys() - {"input"}}
        return None

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self.start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: self._hand_over(*engine.state.output))
        engine.add_event_handler(Events.COMPLETED, self._report)

    def start(self) -> None:
        if self.has_started:
            return
        self.has_started = True
        if not self.given:
            raise UserError("Give --input: an image, a DICOM series' folder, a folder of either, or a list of them.")
        logger.info(f"Predicting with {self.model.title}, which segments {self.model.scope.describe(self.task)}.")
        if self.removes_specks:
            logger.info(f"Stray specks are removed, and listed in {RESULTS}. To keep them: --keep_largest False")

    def _hand_over(self, case: dict[str, Any]) -> None:
        self._wait(MOST_WAITING)
        held = [] if "error" in case else [case["scan"].array, case.get("logits", np.empty(0))]
        size = sum(array.nbytes for array in held)
        self.waiting.append((self.writer.submit(self.write, dict(case)), size))

    def _wait(self, most: int) -> None:
        while len(self.waiting) > most or sum(size for _, size in self.waiting) > MOST_WAITING_BYTES:
            self.done.append(self.waiting.popleft()[0].result())

    def write(self, case: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """Write a finished case's files, and return its entry for `done`."""
        outcome: dict[str, Any] = {key: case[key] for key in case.keys() & {"error"}}
        if not outcome:
            with noting_error(outcome, case["scan"].source):
                outcome |= self._write_files(case)
        return case["index"], outcome

    def _write_files(self, case: dict[str, Any]) -> dict[str, Any]:
        scan, job = case["scan"], case["job"]
        values, rows = self._contents(case)
        mask = f"{case['name']}_seg{mask_suffix(scan)}"
        extras = {kind: name for kind, extra in EXTRAS.items() if (name := extra.name(case["name"], scan))}
        note = {"sizes": rows, "suits": list(extras), "maker": self.maker}
        note |= {"input": self.outcomes[case["index"]]["input"]} | {
            key: case[key] for key in ["removed"] if case.get(key)
        }
        with self.folder.writing(self._no_input(mask), job, case["source"], note) as partial:
            save_mask(partial, values, scan)
        space = case["label_space"]
        for structure, within in space.apart(values) if space.overlapping else ():
            name = f"{STRUCTURES}/{case['name']}/{quote(structure, ' ')}{mask_suffix(scan)}"
            with self.folder.writing(self._no_input(name), source=case["source"]) as partial:
                save_mask(partial, within.view(np.uint8) * (255 if scan.is_picture else 1), scan)
        due = {kind: name for kind, name in extras.items() if not self.folder.finished(job + kind)}
        for name in due.values():  # they show an earlier mask
            self.folder.discard(self._no_input(name))
        for kind in filter(due.__contains__, self.wanted):
            with self.folder.writing(due[kind], job + kind, case["source"]) as partial:
                EXTRAS[kind].save(partial, case, self.task)
        return {"output": str((self.folder.path / mask).absolute()), **note}

    def _contents(self, case: dict[str, Any]) -> tuple[np.ndarray, list[dict[str, Any]]]:
        """The mask's label values, and its rows of sizes."""
        if "frames" not in case:
            return case["label_space"].stored(case["mask"]), sizes(case["mask"], case["scan"], self.task)
        values, rows = zip(
            *(self._contents(frame | {"label_space": case["label_space"]}) for frame in case["frames"]), strict=True
        )
        return np.stack(values), [row | {"frame": index} for index, own in enumerate(rows) for row in own]

    def _no_input(self, name: str) -> str:
        path = self.folder.path / name
        if path.exists() and path.resolve() in self.protected:
            raise UserError(f"{path}: is an input, so no output may replace it. Use another --output_dir.")
        return name

    def _report(self) -> None:
        self._wait(0)
        self.writer.shutdown()
        for index, outcome in from_all_ranks(self.done):
            self.outcomes[index] |= outcome
        from_first_rank(self._write_results)

    def _write_results(self) -> None:
        """This command's inputs come first, and then those of earlier commands whose masks are still there."""
        self.folder, ours = OutputFolder(self.folder.path), {one.get("output") for one in self.outcomes}
        masks = {str(path.absolute()): note for path, note in self._earlier().items()}
        earlier = [note | {"output": output} for output, note in masks.items() if output not in ours]
        keys = ("input", "output", "removed", "error")
        results = [{key: one[key] for key in keys if key in one} for one in (*self.outcomes, *earlier)]
        with self.folder.writing(RESULTS) as partial:
            partial.write_text(json.dumps(results, indent=2) + "\n", encoding="ascii")
        done = {item.name: one for item, one in zip(self.inputs, self.outcomes, strict=True) if "output" in one}
        sized = [*done.items(), *((one["name"], one) for one in earlier)]
        loops = {name for name, one in sized if "frame" in one["sizes"][0]}
        with self.folder.writing(VOLUMES) as partial:
            rows = ({"case": name, "frame": "", **row} for name, one in sized for row in one["sizes"])
            write_csv(partial, (*SIZE_COLUMNS, "frame") if loops else SIZE_COLUMNS, rows)
        for kind in self.wanted:
            without = {name for name, one in done.items() if kind not in one["suits"]}
            if unsuited := len(without & loops):
                logger.warning(f"--{kind} is not for scans over time, so {unsuited} inputs got no such file.")
            if unsuited := len(without - loops):
                logger.warning(f"--{kind} is for {EXTRAS[kind].only_for}, so {unsuited} inputs got no such file.")
        errors = [result["error"] for result in results if "error" in result]
        summary = f"{len(done)} of {len(self.outcomes)} masks are in {self.folder.path}"
        if errors:
            raise UserError("\n".join([*errors[:MOST_SHOWN], f"{summary}; {RESULTS} there lists every input."]))
        logger.info(f"{summary}, and their sizes in {VOLUMES}.")

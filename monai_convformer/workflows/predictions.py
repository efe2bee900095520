"""Batch inference: which inputs are still to do, their masks, and `results.json`."""

import json
import logging
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events

from .. import __version__
from ..data.files import content_digest, mask_suffix, write_mask
from ..data.inputs import Input, find_inputs
from ..data.outputs import OutputFolder
from ..data.transforms import stored_values
from ..distributed import from_all_ranks, from_first_rank
from ..errors import MOST_SHOWN, UserError
from ..storage import digest, files_digest, to_json
from .bundle_runner import running_config
from .evaluator import noting_error
from .model import TrainedModel
from .options import PredictOptions

logger = logging.getLogger(__name__)

RESULTS = "results.json"


class MaskWriter:
    """Lists the inputs that need a mask as `data` and, attached to the evaluator, writes the masks."""

    def __init__(self, options: PredictOptions, model: TrainedModel) -> None:
        self.given = options.input or ((options.dataset_dir,) if options.dataset_dir else ())
        self.task, self.folder = model.task, OutputFolder(options.output_dir or Path("predictions"))
        self.folder.refuse_foreign(RESULTS)
        inputs = self._inputs() if self.given else []  # MONAI's check of a bundle builds all this without an input
        self.protected = {path.resolve() for item in inputs for path in item.images}
        method = digest(
            __version__, files_digest([model.weights]), model.task.model_dump_json(), to_json(running_config())
        )
        self.results, self.data = from_first_rank(lambda: self._pending(inputs, method))
        self.done: list[tuple[int, dict[str, str]]] = []

    def _inputs(self) -> list[Input]:
        """Masks that were written among the inputs do not become inputs, unless they are named."""
        named = {path.resolve() for path in self.given}
        found = find_inputs(self.given, channels=self.task.channels, exclude=self.folder.path)
        return [item for item in found if item.images[0].resolve() in named or not self.folder.wrote(item.images[0])]

    def _pending(self, inputs: list[Input], method: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        results, data = [], []
        for index, item in enumerate(inputs):
            results.append(result := {"input": str(item.images[0])})
            with noting_error(result, item.images[0]):
                source = digest(str(item.images[0].resolve())), content_digest(item.images)
                job = digest(method, item.name, source[1])
                if output := self.folder.finished(job):
                    result["output"] = str(output.absolute())
                else:
                    data.append({"image": item.images, "name": item.name, "index": index, "job": job, "source": source})
        if skipped := sum("output" in result for result in results):
            logger.info(f"Skipping {skipped} inputs whose masks this model has already written.")
        return results, data

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._refuse_no_input)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: self._write(engine.state.output))
        engine.add_event_handler(Events.COMPLETED, self._report)

    def _refuse_no_input(self) -> None:
        if not self.given:
            raise UserError("Give --input: an image, a DICOM series' folder, a folder of either, or a list of them.")

    def _write(self, case: dict[str, Any]) -> None:
        if "error" not in case:
            with noting_error(case, case["scan"].source):
                name = f"{case['name']}_seg{mask_suffix(case['scan'])}"
                path = self.folder.path / name
                if path.resolve() in self.protected:
                    raise UserError(f"{path}: is an input, so no mask may replace it. Use another --output_dir.")
                with self.folder.writing(name, case["job"], case["source"]) as partial:
                    write_mask(partial, stored_values(case["pred"][0], self.task), case["scan"])
                case["output"] = str(path.absolute())
        self.done.append((case["index"], {key: case[key] for key in case.keys() & {"output", "error"}}))

    def _report(self) -> None:
        for index, outcome in from_all_ranks(self.done):
            self.results[index] |= outcome
        from_first_rank(self._write_results)

    def _write_results(self) -> None:
        with self.folder.writing(RESULTS) as partial:
            partial.write_text(json.dumps(self.results, indent=2) + "\n", encoding="ascii")
        errors = [result["error"] for result in self.results if "error" in result]
        summary = f"{len(self.results) - len(errors)} of {len(self.results)} masks are in {self.folder.path}"
        if errors:
            raise UserError("\n".join([*errors[:MOST_SHOWN], f"{summary}; {RESULTS} there lists every input."]))
        logger.info(f"{summary}.")

"""What a run notes about itself, in `configs/run.json`. It holds no path and no case's name."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from monai.utils import ensure_tuple
from pydantic import AfterValidator, BeforeValidator

from monai_convformer.data.learned import Learned, marks_of_names
from monai_convformer.data.scope import Scope
from monai_convformer.data.task import Task
from monai_convformer.trained.locations import RECORD, TASK, stock_preprocessing
from monai_convformer.trained.upgrade import current_parts
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import check_format, digest, read_json, write_json
from monai_convformer.utils.validation import Checked, checked

FORMAT_VERSION = 1
HOLDS_MODEL = "holds_model"  # a config's id: whether its network and preprocessing are those of its bundle's model
ALIAS = re.compile(r"case-[0-9a-f]{24}")


def alias(name: str, pixels: str) -> str:
    """What a record calls a case. Records of earlier releases have the name itself."""
    return name if ALIAS.fullmatch(name) else f"case-{digest(name, pixels)}"


def for_images_alone(steps: Any) -> Any:
    """The config of some preprocessing, whose steps pass over the label where a prediction has none."""
    if isinstance(steps, list):
        return [*map(for_images_alone, steps)]
    if not isinstance(steps, dict):
        return steps
    lenient = {"allow_missing_keys": True} if "label" in ensure_tuple(steps.get("keys")) else {}
    return {key: for_images_alone(value) for key, value in steps.items()} | lenient


def _current(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: for_images_alone(part) if key == "preprocessing" else part for key, part in current_parts(config).items()
    }


def _without_cases(config: Any) -> Any:
    """MONAI Label hands its cases over as a config's values."""
    if isinstance(config, list):
        return [*map(_without_cases, config)]
    if not isinstance(config, dict):
        return config
    is_case = "image" in config and "_target_" not in config
    return None if is_case else {key: _without_cases(value) for key, value in config.items()}


class Progress(Checked):
    finished: bool = False
    iterations: int = 0
    minutes: float = 0
    saved_iteration: int | None = None  # whose weights are in models/model.pt
    validation_dice: float | None = None  # of those weights, on the working grid
    speck_voxels: dict[int, int] = {}  # noqa: RUF012 (by class: a stray component below this size is removed)
    trace_voxels: dict[int, int] = {}  # noqa: RUF012 (by class that a scan may lack: below this size in all, it does)
    largest_component: tuple[int, ...] = ()  # classes that an earlier release cleaned, without knowing such a size


class Record(Checked):
    format_version: Literal[1] = 1
    versions: dict[str, str]
    seed: int
    fold: int | None
    iterations: int | None
    minutes: float | None
    ranks: int
    device: str
    phantom: bool
    task: dict[str, Any]  # as trained: users edit task.json to pass it back
    network_def: Annotated[dict[str, Any], BeforeValidator(current_parts)] = {}  # noqa: RUF012 (pydantic copies defaults)
    preprocessing: Annotated[Any, BeforeValidator(for_images_alone), BeforeValidator(current_parts)] = (
        None  # only where it was overridden
    )
    scope: Scope | None = None  # of the scans that it learned from
    progress: Progress = Progress()
    config: Annotated[dict[str, Any], AfterValidator(_current)]
    data: str  # a digest of all images and labels
    split: dict[str, dict[str, str]]  # side, then a case's alias, then a digest of the image's pixels
    learned_before: list[str]  # the same digests, of what a fine-tuned model's ancestors were trained on
    learned_marks: tuple[str, ...] = ()  # digests that know its and its ancestors' patients again
    inherited_terms: tuple[str, ...] | None = None  # of its ancestors' data; None where they were not recorded

    @property
    def images(self) -> set[str]:
        """Digests of all of its own dataset."""
        return {pixels for cases in self.split.values() for pixels in cases.values()}

    @property
    def aliases(self) -> dict[str, dict[str, str]]:
        """The split without names, even where the record has them."""
        return {side: {alias(*case): case[1] for case in cases.items()} for side, cases in self.split.items()}

    @property
    def learned(self) -> set[str]:
        return {*self.split["train"].values(), *self.learned_before}

    @property
    def met(self) -> Learned:
        held_out = {*self.split["val"].values(), *self.split["test"].values()}
        return Learned(self.learned, {*self.learned_marks} or marks_of_names(self.split["train"]), held_out)

    @property
    def entries(self) -> dict[str, Any]:
        """What a config must hold to be this model's."""
        return {"network_def": self.network_def, "preprocessing": self.preprocessing or stock_preprocessing()}

    def refuse_edited(self, task: Task, bundle: Path, keys: Iterable[str]) -> None:
        """Weights fit the task that they were trained with. Classes may be renamed."""
        trained = checked(Task, self.task, f"{bundle / RECORD}: ").model_dump(mode="json")  # with keys that came later
        now, then = (
            keyed | {"labels": [*keyed["labels"].values()]} for keyed in (task.model_dump(mode="json"), trained)
        )
        if edited := [f"{key} was {json.dumps(trained[key])}" for key in keys if now[key] != then[key]]:
            raise UserError(
                f"{bundle / TASK}: was edited after training: {'; '.join(edited)}. Restore it and edit a copy."
            )

    def save(self, bundle: Path) -> None:
        content = self.model_dump(mode="json")
        private = {
            "split": self.aliases,
            "learned_marks": sorted(self.met.marks),
            "config": _without_cases(content["config"]),
        }
        write_json(bundle / RECORD, content | private)


def read_record(bundle: Path) -> Record:
    content = read_json(bundle / RECORD)
    if isinstance(content, dict):
        check_format(content.get("format_version"), FORMAT_VERSION, bundle / RECORD)
    return checked(Record, content, f"{bundle / RECORD}: ")


def is_finished(folder: Path) -> bool:
    return (folder / RECORD).is_file() and read_record(folder).progress.finished

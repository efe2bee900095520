"""What a run notes about itself, in `configs/run.json`. It holds no path."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from monai.utils import ensure_tuple
from pydantic import AfterValidator, BeforeValidator
from pydantic_core import to_jsonable_python

from monai_convformer.data.learned import Learned, marks_of_names
from monai_convformer.data.scope import Scope
from monai_convformer.data.task import Task
from monai_convformer.trained.locations import RECORD, TASK, stock_preprocessing
from monai_convformer.trained.upgrade import current_parts
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import check_format, read_json, write_json
from monai_convformer.utils.validation import Checked, checked

FORMAT_VERSION = 1
HOLDS_MODEL = "holds_model"  # a config's id: whether its network and preprocessing are those of its bundle's model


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


class Progress(Checked):
    finished: bool = False
    iterations: int = 0
    minutes: float = 0
    saved_iteration: int | None = None  # whose weights are in models/model.pt
    validation_dice: float | None = None  # of those weights, on the working grid
    speck_voxels: dict[int, int] = {}  # noqa: RUF012 (by class: a stray component below this size is removed)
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
    split: dict[str, dict[str, str]]  # side, then case name, then a digest of the image's pixels
    learned_before: list[str]  # the same digests, of what a fine-tuned model's ancestors were trained on
    learned_marks: tuple[str, ...] = ()  # digests that know its and its ancestors' patients again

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
        defaults = {key: field.default for key, field in Task.model_fields.items() if not field.is_required()}
        trained = to_jsonable_python(defaults) | self.task  # which lacks the keys that came after it
        now, then = (
            keyed | {"labels": [*keyed["labels"].values()]} for keyed in (task.model_dump(mode="json"), trained)
        )
        if edited := [f"{key} was {json.dumps(trained[key])}" for key in keys if now[key] != then[key]]:
            raise UserError(
                f"{bundle / TASK}: was edited after training: {'; '.join(edited)}. Restore it and edit a copy."
            )

    def save(self, bundle: Path) -> None:
        write_json(bundle / RECORD, self.model_dump(mode="json"))


def read_record(bundle: Path) -> Record:
    content = read_json(bundle / RECORD)
    if isinstance(content, dict):
        check_format(content.get("format_version"), FORMAT_VERSION, bundle / RECORD)
    return checked(Record, content, f"{bundle / RECORD}: ")

"""The task: what the images and labels are and how to train on them. Training and inference both read it."""

from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, create_model, model_validator

from monai_convformer.networks import PRESETS, VARIANTS, Architecture, Backbone
from monai_convformer.options import PixelSpacing
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import check_format, read_json
from monai_convformer.utils.validation import Checked, checked

FORMAT_VERSION = 1
MOST_CLASSES = 256  # class maps are uint8

PresetName = Literal[*PRESETS]  # type: ignore[valid-type]
VariantName = Literal[*VARIANTS]  # type: ignore[valid-type]
Share = Annotated[float, Field(ge=0, lt=1)]
ChannelRule = Literal["ct", "mri", "photo", "zscore", "none", "rescale_to_0_1", "rgb_to_0_1"]
Strides = tuple[Literal[1, 2], ...]
Kernel = tuple[Literal[1, 3], ...]


class Pretrained(Checked):
    """The published encoder that a network starts from. It holds no path."""

    name: str  # OWNER/NAME on the Hugging Face Hub, or a folder's own name
    revision: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]  # a commit, or a digest of the folder's weights
    licence: str | None
    backbone: Backbone

    @property
    def is_on_hub(self) -> bool:
        return "/" in self.name

    def __str__(self) -> str:
        return f"{self.name} at {self.revision[:7]}, licence {self.licence or 'not stated'}"


class Task(Checked):
    """docs/planning.md describes each key."""

    format_version: Literal[1] = 1
    name: str

    image_dims: Literal[2, 3]
    channels: PositiveInt
    channel_names: tuple[str, ...]
    oriented: bool
    intensity: Literal["ct", "mri", "photo"]
    channel_intensity: tuple[ChannelRule, ...] = ()
    window: tuple[float, float] | None
    soft_tissue: bool = False
    least_contrast: Share = 0
    slice_axis: Literal[0, 1, 2] | None
    spacing: tuple[PositiveFloat, ...] | None
    size: tuple[PositiveInt, PositiveInt] | None
    keep_shape: bool = False
    scale: PositiveFloat | None = None
    trim: bool = False
    pixel_spacing: PixelSpacing | None = None

    labels: Annotated[dict[str, NonNegativeInt], Field(min_length=2, max_length=MOST_CLASSES)]
    label_aliases: dict[int, int]
    outlines: Literal["keep", "fill"] = "keep"
    regions: dict[str, Annotated[tuple[int, ...], Field(min_length=1)]] = {}  # noqa: RUF012 (pydantic copies defaults)
    ignore: tuple[int, ...] = ()
    numbered: bool = False
    sparse_slices: bool = False
    partial: bool = False

    preset: PresetName
    variant: VariantName
    architecture: Architecture
    pretrained: Pretrained | None = None
    patch: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)]
    strides: tuple[Strides, Strides, Strides, Strides]
    kernels: tuple[Kernel, Kernel, Kernel, Kernel]

    batch_size: PositiveInt
    foreground_share: Annotated[float, Field(ge=0, le=1)]
    mirror_axes: tuple[NonNegativeInt, ...]
    rotation: Annotated[float, Field(ge=0, le=180)]
    zoom: Share
    warp: Share
    intensity_jitter: Share
    batch_dice: bool
    optimizer: Literal["adamw", "muon"]
    learning_rate: PositiveFloat
    pretrained_rate: NonNegativeFloat = 3e-5
    weight_decay: NonNegativeFloat
    warmup: Share
    decay_power: NonNegativeFloat
    average: Share
    iterations: PositiveInt
    validation_fraction: Share
    keep: Literal["best", "last"]

    @property
    def spatial_dims(self) -> int:
        """Of the network: 2 for pictures, and for volumes that are segmented slice by slice."""
        return len(self.patch)

    @property
    def channel_rules(self) -> tuple[ChannelRule, ...]:
        return self.channel_intensity or (self.intensity,) * self.channels

    @property
    def display_window(self) -> tuple[float, float] | None:
        """For pictures of a scan, which show its first channel."""
        return self.window if self.channel_rules[0] == "ct" else None

    @property
    def class_names(self) -> list[str]:
        return list(self.labels)

    @property
    def num_classes(self) -> int:
        return len(self.labels)

    @property
    def region_classes(self) -> list[list[int]] | None:
        """The classes that make up each structure, unless those are one and the same and every voxel is labelled."""
        if not self.regions:
            return [[index] for index in range(1, self.num_classes)] if self.partial else None
        return [[[*self.labels.values()].index(value) for value in values] for values in self.regions.values()]

    @property
    def network_shape(self) -> dict[str, Any]:
        return asdict(self.architecture)

    @property
    def pretrained_shape(self) -> dict[str, Any] | None:
        is_standard = {*self.channel_rules} <= {"ct", "mri", "photo", "zscore"}
        return asdict(self.pretrained.backbone) | {"standardise": not is_standard} if self.pretrained else None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        dims, volumes = self.spatial_dims, self.image_dims == 3
        size, background = self.architecture, next(iter(self.labels.items()))
        widths = (*size.widths[1:], size.encoder_width)
        rules = {
            "patch must have 2 sides for pictures and with a slice_axis, and otherwise 3": dims
            == self.image_dims - (self.slice_axis is not None),
            f"strides and kernels must each have {dims} values per stage, like patch": all(
                len(stage) == dims for stage in (*self.strides, *self.kernels)
            ),
            f"spacing must have {dims} values, like patch": not volumes or len(self.spacing or ()) == dims,
            "pictures take a size or a scale, and volumes a spacing": (self.spacing is not None) == volumes
            and sum(grid is not None for grid in (self.spacing, self.size, self.scale)) == 1,
            "pretrained needs a patch of 2 sides": dims == 2 or not self.pretrained,
            "pixel_spacing is for pictures": not (volumes and self.pixel_spacing),
            f"mirror_axes must be below {dims}": all(axis < dims for axis in self.mirror_axes),
            "intensity ct needs a window of [low, high]": self.intensity != "ct"
            or (self.window is not None and self.window[0] < self.window[1]),
            "channel_intensity must have a rule for every channel, or none": len(self.channel_rules) == self.channels,
            "intensity must be ct if channel_intensity has ct, and not otherwise": (self.intensity == "ct")
            == ("ct" in self.channel_rules),
            "architecture: each of heads must divide its stage's width": all(
                heads > 0 and width % heads == 0 for width, heads in zip(widths, size.heads, strict=True)
            ),
            "architecture: first_attended must be 0, 1 or 2": size.first_attended in range(3),
            "labels must start with the background: the value 0, or any that is named background": background[1] == 0
            or background[0] == "background",
            "channel_names must name every channel, or none": len(self.channel_names) in (0, self.channels),
            "labels must each have their own value": len(set(self.labels.values())) == len(self.labels),
            "regions must be made of values in labels, other than the background's": {*chain(*self.regions.values())}
            <= {*self.labels.values()} - {background[1]},
            "ignore must hold no value of labels": not {*self.ignore} & {*self.labels.values()},
            "ignore and sparse_slices need partial": self.partial or not (self.ignore or self.sparse_slices),
            f"partial allows {MOST_CLASSES - 1} labels": not self.partial or self.num_classes < MOST_CLASSES,
            "numbered needs labels with one class besides the background": not self.numbered or self.num_classes == 2,
            "label_aliases must point to values in labels": {*self.label_aliases.values()} <= {*self.labels.values()},
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError("; ".join(broken) + ". A key that is left out is planned from the data.")
        return self


_PartialTask: type[Checked] = create_model(
    "PartialTask",
    __base__=Checked,
    **{key: (field.rebuild_annotation(), None) for key, field in Task.model_fields.items()},  # type: ignore[call-overload]
)


def read_choices(path: Path) -> dict[str, Any]:
    """The keys that a task file sets, checked one by one. The planner chooses the others."""
    content = read_json(path)
    if not isinstance(content, dict):
        raise UserError(f"{path}: a task file must hold one JSON object.")
    check_format(content.get("format_version"), FORMAT_VERSION, path)
    if isinstance(labels := content.get("labels"), dict):  # a tool may have sorted the keys
        zero = next((name for name, value in labels.items() if value == 0), "background")
        first = "background" if "background" in labels and zero != next(iter(labels)) else zero
        content["labels"] = {first: 0} | labels
    return checked(_PartialTask, content, f"{path}: ").model_dump(exclude_unset=True)


def read_task(path: Path) -> Task:
    """A complete task, such as a run saves."""
    return checked(Task, read_choices(path), f"{path}: ")

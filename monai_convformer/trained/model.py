"""A trained model: a run's folder, a shipped one, an archive, one on the Hub, or an ensemble of them."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from pydoc import locate
from typing import Any

import torch
from monai.bundle import ConfigComponent
from monai.utils import ensure_tuple
from torch import nn

from monai_convformer.data.layouts import Case
from monai_convformer.data.scope import Scope
from monai_convformer.data.survey import Facts
from monai_convformer.data.task import Task, read_task
from monai_convformer.trained.fetch import HUB, from_archive, from_hub
from monai_convformer.trained.locations import CROSSVAL, OWN_BUNDLE, TASK, WEIGHTS, shipped_models
from monai_convformer.trained.members import member_folders
from monai_convformer.trained.record import read_record
from monai_convformer.trained.terms import Terms, shared_terms, terms_of
from monai_convformer.trained.weights import load_state, load_weights
from monai_convformer.utils.errors import UserError, did_you_mean
from monai_convformer.utils.storage import digest, files_digest

logger = logging.getLogger(__name__)

# The task's keys that decide what the network is shown and what its outputs stand for.
MEANING = (
    *("image_dims", "channels", "channel_names", "intensity", "channel_intensity", "window", "soft_tissue"),
    *("least_contrast", "slice_axis", "spacing", "size", "keep_shape", "scale", "trim", "labels", "pretrained"),
)
SHARED = ("labels", "regions", "image_dims", "channels", "channel_names")  # by an ensemble's members


def build_network(definition: dict[str, Any], **overrides: Any) -> nn.Module:
    """The untrained network that a run recorded."""
    is_dotted = "." in str(definition.get("_target_"))  # and so needs no search through MONAI's modules
    component = ConfigComponent(definition | overrides, excludes="monai" if is_dotted else None)
    target = locate(str(component.resolve_module_name()))
    if not (isinstance(target, type) and issubclass(target, nn.Module)):
        raise UserError(f"The model's network, {definition.get('_target_')}, is not an installed torch module.")
    return component.instantiate()  # type: ignore[return-value]


class TrainedModel:
    """`model` is a folder, a shipped model's name, an archive or hf:OWNER/NAME; without it, `bundle_root`.

    Several make an ensemble. This is then the first, which gives the working grid, and the rest are its `others`.
    A folder that lists members stands for them all, unless it is taken `alone`. `source` is then that folder, and
    `folder` the first member's.
    """

    def __init__(
        self, model: str | Path | Sequence[str | Path] | None, bundle_root: str | Path = ".", alone: bool = False
    ) -> None:
        sources = [_find(Path(given or bundle_root)) for given in ensure_tuple(model)]
        self.source = sources[0]
        self.folder, *others = sources if alone else [folder for one in sources for folder in member_folders(one)]
        self.task = read_task(self.folder / TASK)
        self.record = read_record(self.folder)
        self.record.refuse_edited(self.task, self.folder, MEANING)
        self.weights = self.folder / WEIGHTS
        self.others: list[TrainedModel] = [TrainedModel(folder, alone=True) for folder in others]
        for other in self.others:
            self._refuse_unlike(other)

    @property
    def members(self) -> list["TrainedModel"]:
        return [self, *self.others]

    def learned(self, cases: Sequence[Case], facts: Mapping[str, Facts]) -> set[str]:
        """The names of the cases whose images or patients any member was trained on."""
        return {name for member in self.members for name in member.record.met.among(cases, facts)}

    @property
    def choosers(self) -> set[str]:
        """Digests of the validation images that chose any member's weights."""
        chosen = [member for member in self.members if member.task.keep == "best"]
        return {image for member in chosen for image in member.record.split["val"].values()}

    @property
    def largest_component(self) -> dict[int, int | None]:
        """The classes whose specks every member removes, with the size of a speck where it is known."""
        limits = [
            dict.fromkeys(progress.largest_component) | progress.speck_voxels
            for progress in (member.record.progress for member in self.members)
        ]
        shared = sorted(set.intersection(*map(set, limits)))
        return {index: min(filter(None, (limit[index] for limit in limits)), default=None) for index in shared}

    @property
    def traces(self) -> dict[int, int]:
        """The classes that a scan may lack, with the size in all below which every member takes them for absent."""
        limits = [member.record.progress.trace_voxels for member in self.members]
        return {index: min(limit.get(index, 0) for limit in limits) for index in limits[0]}

    @property
    def scope(self) -> Scope:
        return Scope.joining(member.record.scope or Scope.told_by(member.task) for member in self.members)

    @property
    def title(self) -> str:
        names = [member.folder.resolve() for member in self.members]
        return " + ".join("the default model" if name == OWN_BUNDLE.resolve() else name.name for name in names)

    @property
    def terms(self) -> Terms:
        """Of the training data of the model in `source`."""
        below = self.members if self.source != self.folder else []  # a bundle speaks for all of its members
        return shared_terms([terms_of(self.source, self.record), *(terms_of(one.folder, one.record) for one in below)])

    @property
    def mirror_axes(self) -> list[int]:
        """As trained, whatever task.json says now."""
        return self.record.task["mirror_axes"]

    @property
    def digest(self) -> str:
        """Of all in the members' folders that decides a mask."""
        tasks = (member.task.model_dump_json(exclude_defaults=True) for member in self.members)
        return digest(files_digest(member.weights for member in self.members), *tasks, str(self.largest_component))

    def load(self, network: nn.Module, device: torch.device | str) -> nn.Module:
        """`network` with the weights, ready to predict."""
        load_weights(network, self.weights)
        return network.to(device).eval()

    def transfer(self, network: nn.Module, task: Task) -> None:
        """Start `network` from these weights, except for layers that depend on classes or channels that differ."""
        fresh = network.state_dict()
        new: tuple[str, ...] = ()
        if task.class_names != self.task.class_names:
            new += ("decoder.deconv_stem.", "decoder.coarse_heads.")
        if task.channels != self.task.channels:
            new += ("conv_stem.",)
        kept = {name: tensor for name, tensor in load_state(self.weights).items() if not name.startswith(new)}
        shapes = {name: tensor.shape for name, tensor in fresh.items() if not name.startswith(new)}
        if shapes != {name: getattr(tensor, "shape", None) for name, tensor in kept.items()}:
            raise UserError(
                f"--finetune: {self.folder} is another network ({self.task.preset}, {self.task.variant}). "
                "Leave the preset, the variant and the network's shape to it."
            )
        network.load_state_dict(fresh | kept)
        anew = f"; {', '.join(part.rstrip('.') for part in new)} start anew" if new else ""
        logger.info(f"Loaded {len(kept)} of {len(fresh)} tensors from {self.folder}{anew}.")

    def _refuse_unlike(self, other: "TrainedModel") -> None:
        for key in SHARED:
            ours, theirs = (str(getattr(member.task, key)) for member in (self, other))
            if ours != theirs:  # as text, since the order of the classes counts
                raise UserError(
                    f"The models of an ensemble must have the same {key}, "
                    f"but {self.folder} has {ours} and {other.folder} has {theirs}."
                )
        if other.record.preprocessing != self.record.preprocessing:
            raise UserError(f"{self.folder} and {other.folder} differ in preprocessing, so they are no ensemble.")


def _find(model: Path) -> Path:
    shipped = shipped_models()
    if (model / TASK).is_file() or (model / CROSSVAL).is_file():
        return model
    if model.is_file():
        return from_archive(model)
    if model.as_posix().startswith(HUB):
        return from_hub(model.as_posix())
    if str(model) in shipped:
        return shipped[str(model)]
    raise UserError(
        f"The model {model} is neither a run's folder, which holds {TASK}, nor an archive, nor a shipped model "
        f"({', '.join(shipped) or 'none is installed'}).{did_you_mean(str(model), shipped)}"
    )

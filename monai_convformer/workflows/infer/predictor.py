"""From an image to its mask. Every prediction takes this way, whoever asks for it."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.networks import eval_mode
from torch import Tensor, nn

from monai_convformer.data.batches import batches
from monai_convformer.data.components import KeepLargestd
from monai_convformer.data.files.arrays import array_scan, as_given
from monai_convformer.data.files.frames import frame_of
from monai_convformer.data.files.pixel_spacing import with_spacing
from monai_convformer.data.files.write import as_in_file
from monai_convformer.data.label_space import LabelSpace
from monai_convformer.data.steps import listed
from monai_convformer.data.task import Task
from monai_convformer.data.transforms import ToScanGridd, on_working_grid
from monai_convformer.data.window_logits import Logits, WindowLogits
from monai_convformer.ops import fixed_weights
from monai_convformer.options import LoadOptions, PixelSpacing
from monai_convformer.trained.locations import OWN_BUNDLE
from monai_convformer.trained.model import TrainedModel
from monai_convformer.training.precision import autocast, half_type
from monai_convformer.utils.errors import UserError, plain_mistakes
from monai_convformer.utils.storage import read_json
from monai_convformer.utils.validation import Checked, checked
from monai_convformer.workflows.config import Config
from monai_convformer.workflows.infer import blocks
from monai_convformer.workflows.infer.features import features_are_smaller, window_logits
from monai_convformer.workflows.infer.inferer import voxels_at_once

logger = logging.getLogger(__name__)

Case = dict[str, Any]


class _Picture(Checked):
    spacing: PixelSpacing | None = None


def predict(images: Sequence[Tensor], network: nn.Module, inferer: Callable, amp: bool) -> Sequence[Tensor]:
    """The logits of preprocessed images of one shape."""
    device, plain = next(network.parameters()).device, [image.as_subclass(Tensor) for image in images]
    batch = torch.stack(plain) if len(plain) > 1 else plain[0][None]
    dtype = half_type(network) if amp else None
    with eval_mode(network) if network.training else torch.no_grad(), autocast(device, dtype), fixed_weights():
        return inferer(batch.to(device), network).float().unbind()


class Predictor:
    """A network between its transforms, and the `others` of an ensemble that it leads. `load` returns one.

    `screen` may refuse a preprocessed case before the network sees it.

    An image is a file, a DICOM series' folder, a list with a file per channel, or an array. An array's `geometry` is
    its `affine`, or its `spacing` and `axes`, and its `channel_axis` where the shape leaves that open. A picture, also
    in a file, takes a `spacing` of its pixels.
    """

    def __init__(
        self,
        task: Task,
        network: nn.Module,
        inferer: Callable,
        preprocessing: Any = None,
        postprocessing: Any = None,
        others: Sequence["Predictor"] = (),
        amp: bool = True,
        screen: Callable[[Case], Case] = dict,
    ) -> None:
        self.task, self.space, self.network, self.inferer = task, LabelSpace(task), network, inferer
        self.preprocessing, self.postprocessing, self.others, self.amp = preprocessing, postprocessing, others, amp
        self.screen = screen

    @classmethod
    def load(cls, bundle: Path = OWN_BUNDLE, **typed: Any) -> Self:
        """As the `inference.json` of `bundle` builds it, with the options that choose a model."""
        options = {name: value for name, value in checked(LoadOptions, typed, "--") if name in typed}
        config = Config(ConfigParser(read_json(bundle / "configs/inference.json") | options | {"bundle_root": bundle}))
        with plain_mistakes():
            config.prepare()
            return cls.of(config, **{name: config[name] for name in ("postprocessing", "others", "screen")})

    @classmethod
    def of(cls, config: Config, **parts: Any) -> Self:
        network, inferer, preprocessing = (config[name] for name in ("network", "inferer", "preprocessing"))
        return cls(config["plan"], network, inferer, preprocessing, amp=config["options"].amp, **parts)

    def __call__(self, image: Any, **geometry: Any) -> np.ndarray:
        """The mask, in the dataset's own label values."""
        return self._result(lambda case: self.space.stored(self.finish(case)["mask"]), image, geometry)

    def structures(self, image: Any, **geometry: Any) -> dict[str, np.ndarray]:
        """Each structure's boolean mask, by name. They may overlap."""
        return dict(self.space.apart(self(image, **geometry)))

    def probabilities(self, image: Any, **geometry: Any) -> np.ndarray:
        """(classes, *the mask's shape), in the order of `task.labels`."""
        return self._result(
            lambda case: case["grid"].probabilities_to_scan(case["logits"], self.space), image, geometry
        )

    def case(self, image: Any, **geometry: Any) -> Case:
        """The preprocessed image, with its logits. A scan over time is refused."""
        with plain_mistakes():
            return self.with_logits([self.preprocessing(self._data(image, geometry))])[0]

    def frames(self, case: Case) -> Iterator[Case]:
        """Each frame of a preprocessed case's `loop`, with its logits. They are computed a batch at a time."""
        loop = self.screen(case)["loop"]  # as a whole: a loop may begin with dark frames
        doubt = (
            "" if loop.is_picture else " If they are contrasts and not times, give only the one that the model is for."
        )
        logger.info(f"{loop.source}: each of its {loop.frames} frames is segmented by itself.{doubt}")
        frames = (self.preprocessing({"image": frame_of(loop, index), "frame": index}) for index in range(loop.frames))
        for batch in batches(frames, voxels_at_once(next(self.network.parameters()).device)):
            yield from self.with_logits(batch)

    def with_logits(self, cases: Sequence[Case]) -> list[Case]:
        """Preprocessed cases with `pred`, the logits on their `image`, and `logits`, the same on the working grid."""
        done = []
        for _, alike in groupby(cases, lambda case: case["image"].shape):
            batch: list[Case] = [
                (case if "frame" in case else self.screen(case)) | {"label_space": self.space} for case in alike
            ]
            for case, pred in zip(batch, self._outputs(batch), strict=True):
                if "scan" in case and not (
                    pred.is_finite() if isinstance(pred, WindowLogits) else pred.amax().isfinite()
                ):
                    raise UserError(f"{case['scan'].source}: the model's output is no number. Its training diverged.")
                done.append(case | {"pred": pred, "logits": on_working_grid(pred, case, self.preprocessing)})
        return self._averaged(done) if self.others else done

    def finish(self, case: Case) -> Case:
        """`case` after the post-processing, with `mask`: its class map, on the scan's grid if it has a scan."""
        pred = case["pred"]
        if not (isinstance(pred, WindowLogits) and _takes_window_logits(self.postprocessing)):
            pred = pred.float() if isinstance(pred, WindowLogits) else pred
            pred = MetaTensor(pred, meta=dict(getattr(case["image"], "meta", {})) or None)
        case = self.postprocessing(case | {"pred": pred}) if self.postprocessing else case
        final = ToScanGridd(self.preprocessing)(case) if "scan" in case else case
        return case | {"mask": self.space.decide(torch.as_tensor(final["pred"]))}

    def finish_loop(self, case: Case) -> Case:
        """`case` with its `loop` as the `scan`, and with `frames`: the `scan` and the `mask` of each, but no logits."""
        frames, removed = [], []
        for frame in map(self.finish, self.frames(case)):
            frames.append({"scan": frame_of(case["loop"], frame["frame"]), "mask": frame["mask"]})
            removed += [speck | {"frame": frame["frame"]} for speck in frame.get("removed", ())]
        kept = {key: case[key] for key in case.keys() - {"image", "loop"}}
        return kept | {"scan": case["loop"], "frames": frames, "removed": removed}

    def _data(self, image: Any, geometry: dict[str, Any]) -> Case:
        """What the preprocessing takes."""
        spacing = None
        if self.task.image_dims == 2 and all(geometry.get(key) is None for key in ("affine", "axes")):
            geometry = dict(geometry)
            spacing = checked(
                _Picture, {"spacing": np.array(geometry.pop("spacing", None), object).tolist()}, ""
            ).spacing
        items = image if isinstance(image, list | tuple) and image else [image]
        if not all(isinstance(item, str | os.PathLike) for item in items):
            scan = array_scan(image, self.task.image_dims, self.task.channels, self.task.oriented, **geometry)
            return {"image": with_spacing(scan, spacing and spacing[:: -1 if scan.given_turned >= 5 else 1])}
        if geometry:
            raise UserError(f"{' and '.join(geometry)} can be given only with an array. A file has its own.")
        return {"image": image, "pixel_spacing": spacing}

    def _result(self, of_case: Callable[[Case], np.ndarray], image: Any, geometry: dict[str, Any]) -> np.ndarray:
        """What `of_case` makes of the image's logits, or of each frame's, with the axes that the caller's image has."""
        with plain_mistakes():
            case = self.preprocessing(self._data(image, geometry) | {"by_frames": True})
            if "loop" not in case:
                return as_given(as_in_file(of_case(self.with_logits([case])[0]), case["scan"]), case["scan"])
            results = [*map(of_case, self.frames(case))]
        return as_in_file(np.stack(results, axis=-1 - len(case["loop"].shape)), case["loop"])

    def _outputs(self, cases: Sequence[Case]) -> Sequence[Logits]:
        """The logits or, for a validation case whose logits are too many and that nothing will read, the class map."""
        images, classes = [case["image"].as_subclass(Tensor) for case in cases], len(self.space)
        if "scan" in cases[0] and features_are_smaller(images[0], self.network, self.inferer):
            return [
                window_logits(image, self.network, self.inferer, partial(predict, amp=self.amp)) for image in images
            ]
        if "scan" in cases[0] or self.postprocessing or classes * images[0][0].numel() <= blocks.MOST_LOGITS:
            return predict(images, self.network, self.inferer, self.amp)

        def decide(block: Tensor) -> np.ndarray:
            return self.space.decide(*predict([block], self.network, self.inferer, self.amp))

        return [blocks.by_blocks(decide, image, classes, self.task.patch) for image in images]

    def _averaged(self, cases: list[Case]) -> list[Case]:
        """Each member works on its own grid, and their mean lies on this one's."""
        for count, other in enumerate(self.others, 1):
            theirs = other.with_logits([other.preprocessing({"image": case["scan"]}) for case in cases])
            for case, member in zip(cases, theirs, strict=True):
                moved = member["grid"].logits_to_grid(member["logits"], case["grid"])
                case["logits"] = self.space.mean(case["logits"], count, moved)
        return [case | {"pred": case["logits"], "is_undone": True} for case in cases]


def _takes_window_logits(postprocessing: Any) -> bool:
    """Whether it reaches the scan's grid before any step that needs a tensor of logits."""
    kinds = [*map(type, listed(postprocessing))]
    return ToScanGridd in kinds and {*kinds[: kinds.index(ToScanGridd)]} <= {KeepLargestd}


def other_members(model: TrainedModel, config: Config) -> list[Predictor]:
    """The rest of an ensemble, each as `config` would build it alone."""
    return [Predictor.of(config.with_values(model=other.folder)) for other in model.others]

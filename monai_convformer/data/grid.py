"""Between a scan's own voxels and the grid that the network works on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

import numpy as np
import torch
from nibabel.orientations import io_orientation
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.data.files import Scan
from monai_convformer.data.files.values import count_values
from monai_convformer.data.label_space import UNLABELLED, LabelSpace
from monai_convformer.data.margins import Margins, flat_margins, within
from monai_convformer.data.window_logits import Logits, WindowLogits
from monai_convformer.ops.upsampled_argmax.reference import running_argmax
from monai_convformer.training.augmentation import THICK
from monai_convformer.utils.errors import UserError

MOST_WORKING_VOXELS = 2**30
SLAB_VOXELS = 2**20
MOST_COPIED = 2**26  # logits: going to the scan all at once is faster than by planes, but takes three copies


@dataclass(frozen=True)
class Axes:
    """A reordering of an array's last axes: flip `flips`, then permute by `order`."""

    flips: tuple[int, ...]
    order: tuple[int, ...]

    @classmethod
    def of(cls, scan: Scan, slice_axis: int | None = None) -> "Axes":
        """Pictures stay as they are, and the rest go to the nearest of RAS; with `slice_axis`, slices come first."""
        if scan.is_picture:
            return cls((), (0, 1))
        towards, signs = io_orientation(scan.affine[:, [*range(len(scan.shape)), 3]]).T
        order = np.argsort(towards).tolist()
        if slice_axis is not None:
            lone = order.index(scan.shape.index(1)) if 1 in scan.shape else None  # a single slice
            across = thick_axis([scan.spacing[axis] for axis in order], slice_axis) if lone is None else lone
            order.insert(0, order.pop(across or 0))
        return cls(tuple(np.flatnonzero(signs < 0).tolist()), tuple(order))

    def arrange(self, per_axis: Sequence[float]) -> list:
        return [per_axis[axis] for axis in self.order]

    def apply(self, array: np.ndarray) -> np.ndarray:
        """(channels, *spatial), as a view."""
        return np.flip(array, tuple(axis + 1 for axis in self.flips)).transpose(0, *(axis + 1 for axis in self.order))

    def undo(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array.transpose(0, *(np.argsort(self.order) + 1)), tuple(axis + 1 for axis in self.flips))


def thick_axis(spacing: Sequence[float], otherwise: int | None = None) -> int | None:
    *_, second, largest = np.argsort(spacing)
    return int(largest) if spacing[largest] >= THICK * spacing[second] else otherwise


@dataclass(frozen=True)
class Grid:
    """How one scan maps to the working grid. Within the `margins`, both cover the same box."""

    axes: Axes
    scan_shape: tuple[int, ...]  # in working order, without the margins
    shape: tuple[int, ...]
    margins: Margins = ()  # in working order; they are background

    @classmethod
    def of(
        cls,
        scan: Scan,
        spacing: Sequence[float] | None,
        size: Sequence[int] | None,
        slice_axis: int | None,
        scale: float | None = None,
        trim: bool = False,
        keep_shape: bool = False,
    ) -> "Grid":
        axes = Axes.of(scan, slice_axis)
        margins = flat_margins(axes.apply(scan.array)) if trim else ()
        sides, own = within(axes.apply(scan.array), margins).shape[1:], axes.arrange(scan.spacing)
        if size and keep_shape:
            scale, size = min(np.divide(size, sides)), None
        if spacing is not None:
            wanted = [*own[: len(own) - len(spacing)], *spacing]  # slices keep their distance
            size = [max(1, round(side * old / new)) for side, old, new in zip(sides, own, wanted, strict=True)]
        shape = tuple(size or (max(1, round(side * (scale or 1))) for side in sides))
        if prod(shape) > MOST_WORKING_VOXELS:
            raise UserError(
                f"{scan.source}: would have {prod(shape):,} voxels at the task's spacing, over the limit of "
                f"{MOST_WORKING_VOXELS:,}. Check the spacing and the units in its header."
            )
        return cls(axes, sides, shape, margins if np.any(margins) else ())

    @property
    def corner(self) -> list[int]:
        """Where the box starts in the scan, in working order."""
        return [first for first, _ in self.margins] or [0] * len(self.shape)

    def arranged(self, array: np.ndarray) -> np.ndarray:
        """A view of (channels, *the scan's shape) in working order, without the margins."""
        return within(self.axes.apply(array), self.margins)

    def affine(self, scan_affine: np.ndarray) -> np.ndarray:
        """From the working grid's voxels to the scan's space."""
        to_scan = np.diag([0.0] * len(self.shape) + [1.0] * (4 - len(self.shape)))
        for axis, (own, side, scan_side) in enumerate(zip(self.axes.order, self.shape, self.scan_shape, strict=True)):
            step, first = scan_side / side, (scan_side / side - 1) / 2 + self.corner[axis]
            to_scan[own, [axis, 3]] = (
                (-step, self._whole_shape[own] - 1 - first) if own in self.axes.flips else (step, first)
            )
        return scan_affine @ to_scan

    def image_to_scan(self, values: Tensor) -> Tensor:
        """(channels, *shape) on the scan's own voxels, in full."""
        resized = torch.stack([resize(one.float(), self.scan_shape) for one in values]).cpu().numpy()
        return _floats(self._with_margins(self.axes.undo(resized)))

    def image_to_working(self, array: np.ndarray) -> Tensor:
        return torch.stack([_resize_as_stored(channel, self.shape) for channel in self.arranged(array)])

    def classes_to_working(self, classes: np.ndarray) -> Tensor:
        """Each class is resized as an image, since picking the nearest voxel would shift and roughen it."""
        arranged = self.arranged(classes)
        if self.shape == self.scan_shape:
            return torch.from_numpy(arranged.copy())
        found = [*count_values(classes)]
        # Labelled voxels count for more where the grid is coarser, or a few annotated slices would vanish.
        coarser = min(np.divide(self.shape, self.scan_shape))
        weights = [coarser / 2 if index == UNLABELLED and coarser < 0.9 else 1 for index in found]
        present = (
            _resize_as_stored(arranged[0] == index, self.shape).mul_(w) for index, w in zip(found, weights, strict=True)
        )
        return torch.from_numpy(np.array(found, np.uint8)[running_argmax(present).numpy()])[None]

    def logits_to_scan(self, logits: Logits, space: LabelSpace) -> np.ndarray:
        """The class map (1, *shape) on the scan's own voxels."""
        if isinstance(logits, WindowLogits) or len(self.shape) == 2 or logits.numel() > MOST_COPIED:
            classes = self._by_planes(logits, lambda plane, shape: space.decide_resized(plane[:, None], [1, *shape]))
            return self._with_margins(classes)
        coarse = self._coarse_shape(logits)
        scores = self.axes.undo(torch.stack([resize(one.float(), coarse) for one in logits]).cpu().numpy())
        # The last axis is outermost, as files have it, so that writing and scoring need not transpose.
        return self._with_margins(space.decide_resized(_floats(scores.T).movedim(-1, 0), self._own_shape[::-1]).T[None])

    def probabilities_to_scan(
        self, logits: Logits, space: LabelSpace, keep: Callable[[Tensor], Tensor] = Tensor.float
    ) -> np.ndarray:
        """The probabilities (classes, *shape) on the scan's own voxels. The likeliest class is `logits_to_scan`'s.

        They are made plane by plane. `keep` turns each (classes, rows, columns) into the (channels, rows, columns)
        to return, so that a summary or a narrower type never needs the memory of them all.
        """
        inner = self._by_planes(logits, lambda plane, shape: keep(space.activate(_resize_planes(plane, shape))).numpy())
        return self._with_margins(inner, keep(space.activate(_background(len(space))[:, None, None])).numpy())

    def logits_to_grid(self, logits: Logits, other: "Grid") -> Tensor:
        """The logits on another working grid of the same scan."""
        if other == self:
            return logits.float()
        if other._own_margins == self._own_margins:
            return replace(other, margins=()).image_to_working(self.axes.undo(logits.float().cpu().numpy()))
        background = _background(len(logits)).view(-1, *[1] * len(self.shape))
        return other.image_to_working((self.image_to_scan(logits.float().cpu() - background) + background).numpy())

    @property
    def _own_margins(self) -> list[tuple[int, ...]]:
        margins = [self.margins[axis] if self.margins else (0, 0) for axis in np.argsort(self.axes.order)]
        return [ends[:: -1 if axis in self.axes.flips else 1] for axis, ends in enumerate(margins)]

    @property
    def _whole_shape(self) -> list[int]:
        return [side + sum(ends) for side, ends in zip(self._own_shape, self._own_margins, strict=True)]

    def _with_margins(self, inner: np.ndarray, fill: np.ndarray | int = 0) -> np.ndarray:
        """(channels, *shape) on all of the scan's voxels, with `fill` for each channel in the margins."""
        if not self.margins:
            return inner
        whole = np.empty_like(inner, shape=(len(inner), *self._whole_shape))
        whole[:] = np.reshape(fill, (-1, *[1] * len(self.shape)))
        self.arranged(whole)[:] = self.axes.apply(inner)
        return whole

    @property
    def _own_shape(self) -> list[int]:
        return [self.scan_shape[axis] for axis in np.argsort(self.axes.order)]

    def _coarse_shape(self, logits: Logits) -> list[int]:
        """To which the logits shrink first, so that they are nowhere finer than the scan."""
        if logits.shape[1:] != self.shape:
            raise ValueError(f"Logits of {tuple(logits.shape[1:])} are off the working grid, {self.shape}.")
        return [*map(min, self.shape, self.scan_shape)]

    def _by_planes(self, logits: Logits, finish: Callable[[Tensor, list[int]], np.ndarray]) -> np.ndarray:
        """(channels, *shape) on the scan's voxels. `finish` makes a plane of it from coarse logits and its shape."""
        coarse, shape = self._coarse_shape(logits), [*self.scan_shape]
        if len(shape) == 2:
            return self.axes.undo(finish(_resize_planes(logits.float().cpu(), coarse), shape)).copy()
        axis = self.axes.order.index(2)  # outermost in files
        del coarse[axis], shape[axis]

        def coarse_plane(index: int) -> Tensor:
            plane = logits.plane(axis, index) if isinstance(logits, WindowLogits) else logits.select(1 + axis, index)
            return plane.float().cpu() if [*plane.shape[1:]] == coarse else _resize_planes(plane.float().cpu(), coarse)

        for index, scores in enumerate(_resized_in_turn(coarse_plane, self.shape[axis], self.scan_shape[axis])):
            plane = finish(scores, shape)
            if index == 0:
                whole = np.empty((len(plane), *self._own_shape[::-1]), plane.dtype).transpose(0, 3, 2, 1)
            np.moveaxis(self.axes.apply(whole), 1 + axis, 0)[index] = plane
        return whole


def _background(classes: int) -> Tensor:
    """Logits that leave no doubt."""
    return torch.tensor([0.0] + [-30.0] * (classes - 1))


def resize(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Linear resizing of a 2D or 3D tensor that averages where it shrinks."""
    if values.dim() == 2:
        return _resize_planes(values[None], shape)[0]
    if shape[0] > len(values):  # the pass across planes is the slower, so it gets the smaller array
        return _resize_planes(_resize_across(values, shape[0]), shape[1:])
    return _resize_across(_resize_planes(values, shape[1:]), shape[0])


def _resize_across(planes: Tensor, count: int) -> Tensor:
    resized = _resize_planes(planes.flatten(1)[None], (count, planes[0].numel()))
    return resized.view(count, *planes.shape[1:])


def _resized_in_turn(plane: Callable[[int], Tensor], old: int, new: int) -> Iterator[Tensor]:
    """What `_resize_across` makes of `old` planes. Each is asked for once, and kept only while it is needed."""
    held: dict[int, Tensor] = {}
    for weights in _resize_across(torch.eye(old)[:, None], new)[:, 0].numpy():
        held = {index: held[index] if index in held else plane(index) for index in np.flatnonzero(weights).tolist()}
        (_, mean), *others = held.items()
        for index, other in others:
            mean = mean.lerp(other, float(weights[index] / weights[: index + 1].sum()))
        yield mean


def _resize_planes(planes: Tensor, shape: Sequence[int]) -> Tensor:
    if planes.shape[1:] == tuple(shape):
        return planes.contiguous()
    if shape[1] == 1 < shape[0]:  # torch's antialiasing gives a single column the value of its first row
        return _resize_planes(planes.mT, shape[::-1]).mT
    shrinks = any(new < old for new, old in zip(shape, planes.shape[1:], strict=True))
    return F.interpolate(planes[:, None], tuple(shape), mode="bilinear", antialias=shrinks)[:, 0]


def _floats(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float32, order="C"))


def _resize_as_stored(array: np.ndarray, shape: Sequence[int]) -> Tensor:
    """Resize in the order that the array has in memory: transposing a whole scan takes longer than shrinking it."""
    order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
    stored, wanted = array.transpose(order), [shape[axis] for axis in order]
    if wanted[0] > len(stored) or stored.size <= SLAB_VOXELS:
        return resize(_floats(stored), wanted).permute(*np.argsort(order))
    # The inner axes go first, slab by slab, so that a large scan is never held as floats.
    slabs = np.array_split(stored, min(len(stored), ceil(stored.size / SLAB_VOXELS)))
    inner = torch.cat([resize(_floats(slab), [len(slab), *wanted[1:]]) for slab in slabs])
    return resize(inner, wanted).permute(*np.argsort(order))

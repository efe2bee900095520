"""A plan in words."""

from collections.abc import Sequence

from monai_convformer.data.planning import geometry
from monai_convformer.data.survey import Facts
from monai_convformer.data.task import Task


def own_grid(task: Task, facts: Sequence[Facts]) -> str:
    """That of a typical case."""
    if task.spacing:
        return f"{_by(geometry.typical_spacing(facts, task.slice_axis).round(2).tolist())} mm"
    return f"{_by(geometry.typical_shape(facts).round().tolist())} pixels"


def _by(values: Sequence[float]) -> str:
    return " x ".join(f"{value:g}" for value in values)


def describe(task: Task) -> str:
    """The plan in a few lines."""
    if task.scale:
        grid = "at their own size" if task.scale == 1 else f"at {task.scale:g} times their size"
    else:
        resized = f"{'fitted into' if task.keep_shape else 'resized to'} {_by(task.size or ())}"
        grid = f"at {_by(task.spacing)} mm" if task.spacing else resized
    grid += ", without flat margins" * task.trim
    slices = "" if task.slice_axis is None else ", slice by slice"
    window = " from {:g} to {:g} HU".format(*task.window) if task.window else ""
    window += " with soft tissue stretched" * (task.soft_tissue and bool(task.window))
    rules = "+".join(task.channel_intensity) or task.intensity
    regions = (f"{name} = {'+'.join(map(str, values))}" for name, values in task.regions.items() if len(values) > 1)
    notes = [
        ", from filled outlines" * (task.outlines == "fill"),
        ", whatever number each object has" * task.numbered,
        f"; as structures, {', '.join(regions)}" * bool(task.regions),
        f"; {', '.join(map(str, task.ignore))} marks unlabelled voxels" * bool(task.ignore),
        "; slices between the drawn ones are unlabelled" * task.sparse_slices,
        "; what was not drawn does not count" * task.partial,
    ]
    return "\n".join(
        [
            f"  images   {task.image_dims}D {rules}{window}, {task.channels} channel(s), {grid}{slices}",
            f"  labels   {', '.join(f'{name} = {value}' for name, value in task.labels.items())}{''.join(notes)}",
            f"  network  {task.spatial_dims}D {task.preset} ({task.variant}), patch {_by(task.patch)}, "
            f"strides {' '.join(''.join(map(str, stage)) for stage in task.strides)}",
            *([f"  encoder  {task.pretrained}, trained at {task.pretrained_rate:g}"] if task.pretrained else []),
            f"  training batch {task.batch_size}, {task.optimizer} at {task.learning_rate:g}, "
            f"mirror axes {list(task.mirror_axes)}, rotation {task.rotation:g} degrees",
        ]
    )

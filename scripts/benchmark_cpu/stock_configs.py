"""The peer of the inference benchmarks: a config of MONAI's own parts, as the Model Zoo writes them."""

from pathlib import Path
from typing import Any, NamedTuple

from monai_convformer.workflows import TrainedModel

BATCH = 16  # pictures, as ours takes them


class Settings(NamedTuple):
    precision: str
    workers: int
    batch: int

    def __str__(self) -> str:
        return f"{self.precision}, {self.workers} loader worker(s), batches of {self.batch}"


def candidates(cases: int, threads: int) -> list[Settings]:
    """What a user would try for speed. Workers and batches gain nothing for a single scan."""
    precisions = ["float32", "bfloat16"][: 1 + ("bf16" in Path("/proc/cpuinfo").read_text())]
    loaders = [(0, BATCH), (max(1, threads // 2), BATCH)] if cases > 1 else [(0, 1)]
    return [Settings(precision, *loader) for precision in precisions for loader in loaders]


def inference(model: TrainedModel, images: Path, output: Path, settings: Settings) -> dict[str, Any]:
    """For a CT or a picture model. Only what surrounds the network differs."""

    def part(target: str, **arguments: Any) -> dict[str, Any]:
        return {"_target_": target, **arguments}

    task, is_volume = model.task, model.task.image_dims == 3
    if is_volume and task.window:
        load = part("LoadImaged", keys="image", ensure_channel_first=True)
        steps = [
            part("Orientationd", keys="image", axcodes="RAS"),
            part("Spacingd", keys="image", pixdim=task.spacing, mode="bilinear"),
            part(
                "ScaleIntensityRanged",
                keys="image",
                a_min=task.window[0],
                a_max=task.window[1],
                b_min=-2,
                b_max=2,
                clip=True,
            ),
        ]
        save = {}
    else:
        load = part("LoadImaged", keys="image", ensure_channel_first=True, reader="PILReader", reverse_indexing=False)
        steps = [
            part("Resized", keys="image", spatial_size=task.size),
            part("NormalizeIntensityd", keys="image", channel_wise=True),
        ]
        save = {"output_ext": ".png"}
    back = [
        part("Invertd", keys="pred", transform="@preprocessing", orig_keys="image", nearest_interp=False),
        part("AsDiscreted", keys="pred", argmax=True),
        part(
            "SaveImaged",
            keys="pred",
            output_dir=str(output),
            separate_folder=False,
            output_dtype="uint8",
            print_log=False,
            **save,
        ),
    ]
    dataset = part(
        "Dataset", data=[{"image": str(path)} for path in sorted(images.iterdir())], transform="@preprocessing"
    )
    return {
        "network": model.record.network_def,
        "preprocessing": part("Compose", transforms=[load, *steps]),
        "evaluator": part(
            "SupervisedEvaluator",
            device="cpu",
            val_data_loader=part(
                "DataLoader", dataset=dataset, batch_size=settings.batch, num_workers=settings.workers
            ),
            network="@network",
            inferer=part(
                "SlidingWindowInferer", roi_size=task.patch, sw_batch_size=settings.batch, overlap=0.5, mode="gaussian"
            ),
            postprocessing=part("Compose", transforms=back),
            val_handlers=[part("CheckpointLoader", load_path=str(model.weights), load_dict={"model": "@network"})],
        ),
        "run": [f"$torch.autocast('cpu', enabled={settings.precision == 'bfloat16'})(@evaluator.run)()"],
    }

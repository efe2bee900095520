"""The peer of the inference benchmarks: a config of MONAI's own parts, as the Model Zoo writes them."""

from pathlib import Path
from typing import Any

from monai_convformer.workflows import TrainedModel


def inference(model: TrainedModel, images: Path, output: Path, backend: str) -> dict[str, Any]:
    """For a CT or a picture model. With the `auto` backend, only what surrounds the network differs."""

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
        part("SaveImaged", keys="pred", output_dir=str(output), separate_folder=False, output_dtype="uint8", **save),
    ]
    dataset = part(
        "Dataset", data=[{"image": str(path)} for path in sorted(images.iterdir())], transform="@preprocessing"
    )
    return {
        "network": model.record.network_def | {"backend": backend},
        "preprocessing": part("Compose", transforms=[load, *steps]),
        "evaluator": part(
            "SupervisedEvaluator",
            device="cpu",
            val_data_loader=part("DataLoader", dataset=dataset),
            network="@network",
            inferer=part("SlidingWindowInferer", roi_size=task.patch, overlap=0.5, mode="gaussian"),
            postprocessing=part("Compose", transforms=back),
            val_handlers=[part("CheckpointLoader", load_path=str(model.weights), load_dict={"model": "@network"})],
        ),
        "run": ["$@evaluator.run()"],
    }

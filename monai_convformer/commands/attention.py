"""`convformer attention`: a picture for each scan of where the deformable attention samples."""

import logging
from typing import Any

from monai_convformer.data.files import content_digest
from monai_convformer.data.inputs import find_inputs
from monai_convformer.data.outputs import OutputFolder
from monai_convformer.options import AttentionOptions
from monai_convformer.utils.storage import digest
from monai_convformer.utils.validation import checked
from monai_convformer.workflows import Predictor
from monai_convformer.workflows.attention import attention_picture

logger = logging.getLogger(__name__)


def save_attention(**typed: Any) -> None:
    """Write `attention_picture` for each scan in `input`, as NAME_attention.png in `output_dir`."""
    options = checked(AttentionOptions, typed, "--")
    model, folder = (
        Predictor.load(model=options.model, device=options.device, any_scan=True),
        OutputFolder(options.output_dir),
    )
    for item in find_inputs(
        options.input, channels=model.task.channels, words=model.task.channel_names, exclude=folder.path
    ):
        if not folder.wrote(item.images[0]):
            picture, name = attention_picture(model, item.images, options.point), f"{item.name}_attention.png"
            source = digest(str(item.images[0].resolve())), content_digest(item.images)
            with folder.writing(name, source=source) as partial:
                picture.save(partial)
            logger.info(f"Wrote {folder.path / name}.")

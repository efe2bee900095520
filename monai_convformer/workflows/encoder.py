"""A run's pretrained encoder: which one its options mean, whether it can be had, and its weights."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from monai_convformer.data.planning.encoder import DEFAULT, gains_from_encoder, with_encoder
from monai_convformer.data.task import Pretrained, Task
from monai_convformer.networks import VisionTransformer
from monai_convformer.options import NO_ENCODER, PlanOptions
from monai_convformer.trained.encoders import Unavailable, encoder_folder, find_encoder, is_named
from monai_convformer.trained.published import load_backbone
from monai_convformer.utils.errors import UserError

logger = logging.getLogger(__name__)

OWN_NETWORK = {"pretrained", "variant", "architecture"}  # who sets one of these keys gets that network and no more


def plan_encoder(task: Task, choices: Mapping[str, Any], options: PlanOptions, is_finetuned: bool) -> Task:
    """`task`, which was planned from `choices`, with the encoder that is asked for or that suits it."""
    given = options.pretrained
    if given is None:
        is_wanted = OWN_NETWORK.isdisjoint(choices) and gains_from_encoder(task, options.iterations, options.minutes)
        return with_encoder(task, DEFAULT) if is_wanted else task
    if is_named(task.pretrained, given):
        return task
    if is_finetuned:
        has = f"the encoder {task.pretrained.name}" if task.pretrained else "no pretrained encoder"
        raise UserError(f"--finetune: the model has {has}. Leave --pretrained to it.")
    if given == NO_ENCODER:
        return task.model_copy(update={"pretrained": None})
    if task.spatial_dims == 3:
        raise UserError(
            "--pretrained: an encoder needs a 2D network, and this task's is 3D. "
            "To segment slice by slice, give patch two sides in a task file."
        )
    return with_encoder(task, find_encoder(given))


def with_encoder_at_hand(task: Task, choices: Mapping[str, Any], options: PlanOptions) -> Task:
    """Fetch the encoder. Only one that nobody asked for can be done without."""
    try:
        if task.pretrained:
            encoder_folder(task.pretrained, options.pretrained)
    except Unavailable as error:
        if options.pretrained or "pretrained" in choices:
            raise UserError(f"{error} Give a folder that holds them as --pretrained, or none.") from error
        logger.warning(f"{error} Training starts from scratch.")
        return task.model_copy(update={"pretrained": None})
    return task


def load_encoder(network: nn.Module, encoder: Pretrained, given: Path | None) -> None:
    for module in network.modules():
        if isinstance(module, VisionTransformer):
            load_backbone(module, encoder_folder(encoder, given), encoder.name)

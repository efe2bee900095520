"""The convolutional baseline that ConvFormer is measured against."""

from collections.abc import Sequence

import torch
from monai.networks.nets import DynUNet

WIDTHS = {2: (16, 32, 64, 128, 192), 3: (16, 32, 64, 128)}  # about 1.5M parameters in each


class PlannedDynUNet(DynUNet):
    """MONAI's DynUNet, shaped by a plan's `patch` and `strides`, with batch norm and deep supervision."""

    def __init__(
        self, in_channels: int, out_channels: int, patch: Sequence[int], strides: Sequence[Sequence[int]]
    ) -> None:
        dims, widths = len(patch), WIDTHS[len(patch)]
        # The plan's stages that halve, then more until the depth is reached. DynUNet cannot halve an odd side.
        wanted = [stage for stage in strides if max(stage) > 1] + [[2] * dims] * len(widths)
        sides, halvings = list(patch), []
        for stage in wanted[: len(widths) - 1]:
            halvings.append([step if side % 2 == 0 else 1 for side, step in zip(sides, stage, strict=True)])
            sides = [side // step for side, step in zip(sides, halvings[-1], strict=True)]
        super().__init__(
            dims,
            in_channels,
            out_channels,
            kernel_size=[3] * len(widths),
            strides=[1, *halvings],
            upsample_kernel_size=halvings,
            filters=widths,
            norm_name="batch",
            deep_supervision=True,
            deep_supr_num=2,
            deep_supr_output="list",
        )
        self.to(memory_format=torch.channels_last if dims == 2 else torch.channels_last_3d)  # type: ignore[call-overload]

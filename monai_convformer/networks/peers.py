"""The MONAI networks that ConvFormer is measured against, each in its fastest layout and safe in bfloat16."""

from collections.abc import Sequence
from typing import Any

from monai.networks.nets import DynUNet, SegResNetDS, SwinUNETR
from torch import Tensor, nn
from torch.nn import functional as F

from monai_convformer.networks.blocks import use_channels_last
from monai_convformer.ops.convolution.reference import reference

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
        _make_quick(self, dims)


class PlannedSegResNet(SegResNetDS):
    """MONAI's SegResNet with deep supervision, as Auto3DSeg has it, at a width that suits a short run."""

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int) -> None:
        super().__init__(spatial_dims, 16, in_channels, out_channels, blocks_down=(1, 2, 2, 2), dsdepth=3)
        _make_quick(self, spatial_dims)

    def forward(self, x: Tensor) -> Any:
        logits: Any = super().forward(_padded(x, 8))
        return [_cut(scale, x, 2**level) for level, scale in enumerate(logits)] if self.training else _cut(logits, x)


class PlannedSwinUNETR(SwinUNETR):
    """MONAI's SwinUNETR at its least width, with batch norm."""

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, feature_size=12, norm_name="batch", spatial_dims=spatial_dims)
        _make_quick(self, spatial_dims)

    def forward(self, x_in: Tensor) -> Tensor:
        return _cut(super().forward(_padded(x_in, 32)), x_in)


PEERS = (PlannedDynUNet, PlannedSegResNet, PlannedSwinUNETR)


class _Conv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return reference(x, self.weight, list(self.stride), self.bias, self.groups)


class _Conv3d(nn.Conv3d):
    def forward(self, x: Tensor) -> Tensor:
        return reference(x, self.weight, list(self.stride), self.bias, self.groups)


def _make_quick(network: nn.Module, dims: int) -> None:
    """Channels go last, and padded convolutions get our reference's guard for very small maps."""
    use_channels_last(network, dims)
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d) and any(module.padding):
            module.__class__ = _Conv2d if dims == 2 else _Conv3d


def _padded(x: Tensor, multiple: int) -> Tensor:
    return F.pad(x, [amount for side in x.shape[:1:-1] for amount in (0, -side % multiple)])


def _cut(logits: Tensor, image: Tensor, stride: int = 1) -> Tensor:
    return logits[tuple(map(slice, [*logits.shape[:2], *(-(-side // stride) for side in image.shape[2:])]))]

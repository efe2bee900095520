"""ConvFormer (Gu et al., arXiv 2211.08564) for 2D and 3D."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from monai.utils import ensure_tuple_rep, look_up_option
from torch import Tensor, nn

from monai_convformer.networks.blocks import ConvNormAct, Recomputable, use_channels_last
from monai_convformer.networks.decoder import Decoder
from monai_convformer.networks.encoder import HybridStem, MultiScaleEncoder
from monai_convformer.networks.presets import PRESETS, VARIANTS, changed
from monai_convformer.networks.pretrained import PretrainedEncoder, add_resized

PerStage = Sequence[Sequence[int] | int]


class ConvFormer(nn.Module):
    """A conv stem, three hybrid stems, a multi-scale encoder and a decoder. It takes inputs of any size.

    Args:
        spatial_dims: 2 or 3.
        in_channels: of the image.
        out_channels: classes, with the background.
        preset: `tiny`, `small` or `paper`.
        variant: `full`, or another row of the paper's Table 4 (see `VARIANTS`).
        strides: of the conv stem and each hybrid stem, each a number or one number per axis.
        kernels: in the same form, 3, or 1 along an axis of thick slices.
        architecture: fields of `Architecture` that replace the preset's.
        dropout: replaces the preset's.
        deep_supervision: in training mode, return a list of logits, finest first, instead of one tensor.
        checkpointing: save memory by computing activations again in the backward pass.
        backend: of the fused ops; `reference` is plain PyTorch.
        pretrained: in 2D, the arguments of a `PretrainedEncoder`, whose features are added to each hybrid stem's.
            Its weights are the caller's to load.
    """

    __module__ = __name__.partition(".")[0]  # a config's short `_target_` is looked for in the modules already imported

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        preset: str = "paper",
        variant: str = "full",
        strides: PerStage = (2, 2, 2, 2),
        kernels: PerStage = (3, 3, 3, 3),
        architecture: Mapping[str, Any] | None = None,
        dropout: float | None = None,
        deep_supervision: bool = False,
        checkpointing: bool = False,
        backend: str = "auto",
        pretrained: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if spatial_dims not in (2, 3):
            raise ValueError(f"spatial_dims must be 2 or 3, not {spatial_dims}.")
        if len(strides) != 4 or len(kernels) != 4:
            raise ValueError("strides and kernels need four entries each: the conv stem, then the hybrid stems.")
        if pretrained and spatial_dims != 2:
            raise ValueError("A pretrained encoder needs spatial_dims 2.")
        size = changed(look_up_option(preset, PRESETS), architecture or {})
        if dropout is not None:
            size = replace(size, dropout=dropout)
        parts = look_up_option(variant, VARIANTS)
        stride = [ensure_tuple_rep(stage, spatial_dims) for stage in strides]
        kernel = [ensure_tuple_rep(stage, spatial_dims) for stage in kernels]
        stem_kernel = [size.stem_kernel if side > 1 else 1 for side in kernel[0]]

        self.spatial_dims, self.in_channels, self.deep_supervision = spatial_dims, in_channels, deep_supervision
        self.conv_stem = ConvNormAct(in_channels, size.widths[0], stem_kernel, stride[0], backend)
        self.hybrid_stems = nn.ModuleList(
            HybridStem(i, kernel[i + 1], stride[i + 1], size, parts, backend) for i in range(3)
        )
        self.multi_scale = MultiScaleEncoder(kernel[-1], size, parts, backend) if parts.additional_encoder else None
        self.decoder = Decoder(out_channels, size.widths, kernel, stride, size.decoder_blocks, backend)
        self.pretrained = PretrainedEncoder(in_channels, size.widths[1:], **pretrained) if pretrained else None

        use_channels_last(self, spatial_dims)
        for module in self.modules():
            if isinstance(module, Recomputable):
                module.checkpointing = checkpointing

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        """(B, in_channels, *shape) to logits (B, out_channels, *shape)."""
        if image.dim() != self.spatial_dims + 2 or image.shape[1] != self.in_channels:
            raise ValueError(
                f"Expected (batch, {self.in_channels}, ...) with {self.spatial_dims} spatial axes, not {image.shape}."
            )
        features = [self.conv_stem(image)]
        known: list[Tensor] = []
        if self.pretrained is not None:
            known = self.pretrained(image)
        for i, stem in enumerate(self.hybrid_stems):
            own = stem(features[-1])
            features.append(add_resized(own, known[i]) if len(known) > 0 else own)
        if self.multi_scale is not None:
            features = features[:1] + self.multi_scale(features[1:])
        supervise = self.deep_supervision and self.training
        logits = self.decoder(features, list(image.shape[2:]), supervise)
        if supervise:
            return logits
        return logits[0]

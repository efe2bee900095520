"""Three decoder stems and the DeConv stem, derived from the encoder's widths and strides."""

from collections.abc import Sequence

from monai.networks.layers import Conv
from torch import Tensor, nn

from monai_convformer.networks.blocks import StackedConvs
from monai_convformer.ops import transposed_convolution


class DeConv(nn.Module):
    """A transposed convolution that undoes a stride, cut to `shape` where a side was odd."""

    def __init__(self, inputs: int, outputs: int, stride: Sequence[int], backend: str) -> None:
        super().__init__()
        self.conv = Conv[Conv.CONVTRANS, len(stride)](inputs, outputs, stride, stride)
        self.backend = backend

    def forward(self, x: Tensor, shape: list[int]) -> Tensor:
        x = transposed_convolution(x, self.conv.weight, self.conv.bias, self.backend)
        for axis, side in enumerate(shape):
            if x.shape[axis + 2] != side:
                x = x.narrow(axis + 2, 0, side)
        return x


class DecoderStem(nn.Module):
    """Up one level, add the encoder's features there, and convolve."""

    def __init__(
        self, inputs: int, width: int, kernel: Sequence[int], stride: Sequence[int], depth: int, backend: str
    ) -> None:
        super().__init__()
        self.up = DeConv(inputs, width, stride, backend)
        self.convs = StackedConvs(width, kernel, depth, backend)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.convs(skip + self.up(x, list(skip.shape[2:])))


class Decoder(nn.Module):
    """From the encoder's four feature maps, finest first, to logits."""

    def __init__(
        self,
        classes: int,
        widths: Sequence[int],
        kernels: Sequence[Sequence[int]],
        strides: Sequence[Sequence[int]],
        depth: int,
        backend: str,
    ) -> None:
        super().__init__()
        self.stems = nn.ModuleList(
            DecoderStem(widths[i + 1], widths[i], kernels[i], strides[i + 1], depth, backend) for i in (2, 1, 0)
        )
        self.deconv_stem = DeConv(widths[0], classes, strides[0], backend)
        # Always built, so that weights load with and without deep supervision.
        self.coarse_heads = nn.ModuleList(Conv[Conv.CONV, len(strides[0])](widths[i], classes, 1) for i in (1, 2))

    def forward(self, features: list[Tensor], shape: list[int], coarse: bool) -> list[Tensor]:
        """Logits of `shape`, followed, with `coarse`, by those of the two coarser decoder stems."""
        decoded = [features[-1]]
        for i, stem in enumerate(self.stems):
            decoded.insert(0, stem(decoded[0], features[-2 - i]))
        logits = [self.deconv_stem(decoded[0], shape)]
        if coarse:
            for i, head in enumerate(self.coarse_heads):
                logits.append(head(decoded[i + 1]))
        return logits

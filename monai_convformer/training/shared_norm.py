"""Batch normalisation over the samples of all ranks."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from monai_convformer.utils.distributed import sum_over_ranks, world_size


def share_statistics(network: nn.Module) -> nn.Module:
    """Convert every batch norm in `network`. The weights and buffers stay the same tensors, under the same names."""
    if next(network.parameters()).is_cuda:
        return nn.SyncBatchNorm.convert_sync_batchnorm(network)
    for module in network.modules():
        if isinstance(module, _BatchNorm):
            module.__class__ = SharedBatchNorm
    return network


class SharedBatchNorm(_BatchNorm):
    """What torch's SyncBatchNorm does on GPUs only. Every rank has a batch of the same size."""

    def _check_input_dim(self, x: Tensor) -> None:
        """Any number of spatial axes will do."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.running_mean is None or self.running_var is None:
            return super().forward(x)
        dtype, x = x.dtype, x.to(self.running_mean.dtype)  # sums need more than half precision
        axes, per_channel = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
        count = x.numel() // x.shape[1] * world_size()
        mean = sum_over_ranks(x.sum(axes)) / count
        centred = x - mean.view(per_channel)
        variance = sum_over_ranks(centred.square().sum(axes)) / count
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum or 0.1)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum or 0.1)
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias.view(per_channel), centred, scale.view(per_channel)).to(dtype)

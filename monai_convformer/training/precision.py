"""Mixed precision."""

import torch
from torch import nn

from monai_convformer.networks import ConvFormer
from monai_convformer.networks.peers import PEERS


def half_type(network: nn.Module) -> torch.dtype | None:
    """bfloat16 where the network's processor has instructions for it, float16 on older NVIDIA cards, or none.

    On a CPU, users' own networks stay in float32: they lack the guard of our `convolution` for very small maps.
    """
    device = next(network.parameters()).device
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    is_guarded = isinstance(network, (ConvFormer, *PEERS))
    return torch.bfloat16 if device.type == "cpu" and is_guarded and cpu_has_bfloat16() else None


def cpu_has_bfloat16() -> bool:
    """Elsewhere torch emulates it, which is slower than float32. `ATEN_CPU_CAPABILITY=avx2` turns it off too."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(device.type if dtype else "cpu", dtype, enabled=dtype is not None)

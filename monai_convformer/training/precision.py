"""Mixed precision."""

import torch


def half_type(device: torch.device) -> torch.dtype | None:
    """bfloat16 where the card has it, else float16, and none off CUDA."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def autocast(dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast("cuda" if dtype else "cpu", dtype, enabled=dtype is not None)

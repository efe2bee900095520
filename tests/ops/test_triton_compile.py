"""The Triton kernels compile for real cards, and to the instructions that their speed depends on. Needs no card."""

import re
from collections import defaultdict
from math import prod
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton", reason="needs Triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from monai_convformer.ops.deformable_attention import gpu as deformable_attention_triton  # noqa: E402
from monai_convformer.ops.depthwise_conv import gpu as depthwise_conv_triton  # noqa: E402


@pytest.fixture
def compile_for(monkeypatch):
    """Calls the ops with every launch stopped once it is compiled; gives the compiled kernels in order of launch."""
    kernels = []
    launch = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(launch(self, *args, warmup=True, **kwargs))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    for module in (deformable_attention_triton, depthwise_conv_triton):
        for kernel in vars(module).values():
            if isinstance(kernel, triton.JITFunction):  # what is compiled here must never be launched on a real card
                monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))

    def call(capability, dtype, shapes, batch=1):
        card = SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", card)
        kernels.clear()
        with torch.device("meta"):
            value = torch.empty(batch, sum(map(prod, shapes)), 2, 64, dtype=dtype)
            weights = torch.empty(*value.shape[:3], len(shapes), 4)
            locations = torch.empty(*weights.shape, len(shapes[0]))
            weight = torch.empty(128, 1, *[3] * len(shapes[0]))
            tokens = deformable_attention_triton.forward(value, shapes, locations, weights)
            deformable_attention_triton.backward(tokens, value, shapes, locations, weights)
            depthwise_conv_triton.forward(tokens, shapes, weight, torch.empty(128))
            depthwise_conv_triton.backward(tokens, tokens, shapes, weight)
        assert len(kernels) == 5
        return list(kernels)

    return call


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [(torch.float32, ((5, 6),)), (torch.float16, ((5, 6), (2, 3))), (torch.bfloat16, ((4, 5, 6),))],
)
def test_kernels_compile_to_wide_loads_and_relaxed_atomics(compile_for, capability, dtype, shapes):
    kernels = compile_for(capability, dtype, shapes)
    assert all(kernel.asm["cubin"] and "ld.global.v4.b32" in kernel.asm["ptx"] for kernel in kernels)
    atomics = {kernel.name: set(re.findall(r"\b(?:atom|red)\.global\S+", kernel.asm["ptx"])) for kernel in kernels}
    (scatter,) = atomics.pop("_backward")
    assert ".relaxed" in scatter and scatter.endswith(".v4.f32" if capability >= 90 else ".f32")
    assert not any(atomics.values())


def test_a_new_image_size_compiles_nothing(compile_for):
    first = compile_for(90, torch.float32, ((5, 6),))
    assert compile_for(90, torch.float32, ((1, 16),), batch=3) == first


def test_only_huge_tensors_get_64_bit_offsets(compile_for):
    def products(shapes):
        kernels = compile_for(90, torch.float32, shapes)
        return [set(re.findall(r"arith\.muli .* tensor<\w+xi(\d+)>", kernel.asm["ttir"])) for kernel in kernels]

    assert products(((5, 6),)) == [{"32"}] * 5
    assert products(((4096, 4097),)) == [{"64"}] * 5

import importlib
import math

import pytest
import torch

from monai_convformer import ops


class Case(torch.nn.Module):
    """One op as a network calls it, with random inputs for any shapes."""

    shapes: list[list[int]]

    def __init__(self, op, shapes):
        super().__init__()
        self.op, self.shapes, self.backend = op, shapes, "auto"
        self.function = getattr(ops, op)
        example = importlib.import_module(f"monai_convformer.ops.{op}.reference").example
        self.inputs = tuple(example(shapes, sum(map(math.prod, shapes)), torch.Generator().manual_seed(1)))

    def forward(self, first, second, third):
        return self.function(first, self.shapes, second, third, self.backend)

    def resized(self, shapes):
        return Case(self.op, shapes)

    def results(self, function=None):
        """The output and all gradients."""
        inputs = [tensor.detach().requires_grad_() for tensor in self.inputs]
        out = (self if function is None else function)(*inputs)
        return out.detach(), *torch.autograd.grad(out, inputs, out.detach().sin())

    def expected(self):
        return self.results(lambda first, *rest: self.function(first, self.shapes, *rest, "reference"))

    def runs_kernel(self):
        out = self(*(tensor.detach().requires_grad_() for tensor in self.inputs))
        return "monai_convformer" in type(out.grad_fn).__name__


@pytest.fixture(params=["deformable_attention", "depthwise_conv"])
def case(request):
    return Case(request.param, [[3, 4, 5], [2, 2, 3]])

"""CUDA graphs. A step has over a thousand small kernels, and launching them takes longer than running them."""

from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_CALLS = 2  # compiling and cuDNN's search must be over before recording


class Replay:
    """`function`, recorded once and then replayed. Shapes must not change, and each call overwrites the results."""

    def __init__(self, function: Callable[..., list[Tensor]]) -> None:
        self.function, self.calls = function, 0
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):  # autograd must meet the stream that will record
                outputs = self.function(*inputs)
            torch.cuda.synchronize()
            return outputs
        if self.calls == WARM_UP_CALLS + 1:
            self.inputs = [tensor.clone() for tensor in inputs]
            # Other threads, such as the loader's that pins memory, may go on using CUDA meanwhile.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.outputs = self.function(*self.inputs)
        torch._foreach_copy_(self.inputs, inputs)
        self.graph.replay()
        return self.outputs

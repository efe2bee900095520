"""Compares a fast path of the CPU with its reference in float64."""

import torch


def assert_close(actual, expected, tolerance=3e-5):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def compare(function, *tensors, path):
    """`function(*tensors, backend)` and its gradients, where the fast `path` must appear in the graph."""
    ours = [tensor.requires_grad_() for tensor in tensors]
    theirs = [tensor.detach().double().requires_grad_() for tensor in tensors]
    actual, expected = function(*ours, "auto"), function(*theirs, "reference")
    assert path in nodes(actual.grad_fn) - nodes(expected.grad_fn)
    grad = torch.randn(actual.shape).to(actual.dtype)
    got, wanted = torch.autograd.grad(actual, ours, grad), torch.autograd.grad(expected, theirs, grad.double())
    for pair in zip((actual, *got), (expected, *wanted), strict=True):
        assert_close(*pair, tolerance=2**-7 if pair[0].dtype == torch.bfloat16 else 3e-5)


def nodes(node):
    return {node.name()}.union(*(nodes(before) for before, _ in node.next_functions)) if node else set()

"""Chooses the backend that runs an op."""

BACKENDS = ("auto", "reference", "numba", "triton")

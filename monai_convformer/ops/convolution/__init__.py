"""Convolution, by Winograd's method on the CPU."""

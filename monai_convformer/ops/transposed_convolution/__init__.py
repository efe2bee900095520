"""Transposed convolution as one matrix product."""

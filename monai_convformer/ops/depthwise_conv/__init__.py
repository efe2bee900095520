"""Depth-wise convolution of tokens."""

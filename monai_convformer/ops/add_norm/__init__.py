"""A residual connection and layer normalisation in one."""

"""What the ops share: the choice of a backend, and launching kernels."""

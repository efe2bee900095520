"""A convolution, its norm and its activation in one call, for predictions."""

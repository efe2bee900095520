"""A softmax over a few numbers."""

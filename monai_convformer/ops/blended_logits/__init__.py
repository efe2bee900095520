"""A plane of logits from the features of overlapping windows."""

"""Measures how well a cross-validation finds masks that were spoiled on purpose."""

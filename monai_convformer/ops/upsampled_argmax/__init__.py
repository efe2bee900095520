"""The best class of interpolated scores."""

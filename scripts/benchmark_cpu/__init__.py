"""Every CPU figure, each beside its peer."""

"""A model's folder on disk. Nothing here knows of a running config."""

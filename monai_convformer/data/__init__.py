"""Datasets, files, tasks and transforms."""

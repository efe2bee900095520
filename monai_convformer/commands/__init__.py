"""The commands that are no bundle workflow."""

"""The training workflow."""

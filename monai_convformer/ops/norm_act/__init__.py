"""Batch norm, activation and residual in one."""

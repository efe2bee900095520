"""Trains several networks through the bundle for the same time, and compares them."""

"""Trains, scores and prints one of the paper's tables."""

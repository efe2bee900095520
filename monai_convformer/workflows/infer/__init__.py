"""Predicting and evaluating."""

"""Trains nnU-Net and ConvFormer on the same cases, and compares their scores and their times."""

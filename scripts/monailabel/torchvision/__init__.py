"""Stands in for torchvision where it is not installed. MONAI Label imports two names that serving never calls."""

"""An image and its label, sampled on one grid."""

"""ConvFormer for MONAI."""

"""Readers of the formats that hold shapes or segments instead of a label map.

Each gives its structures one by one, as a name and a mask on the image's grid.
"""

"""Kernels, one folder each. At present each folder holds its reference, and nothing is public."""

__all__: list[str] = []

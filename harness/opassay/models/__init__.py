"""Pretrained models: finding them, feeding them, and exporting them once."""

"""IBM Z's NNPA: its number format and layouts, the lowering to it, and a simulator."""

"""FLUX from prompt to PNG, on exported, fused and checked graphs. See README.md."""

"""Wrong kernels, which the cases must catch."""

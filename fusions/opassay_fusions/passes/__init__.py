"""One file per pass: its pattern, its conditions and its rewrite."""

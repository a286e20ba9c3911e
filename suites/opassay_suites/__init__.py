"""The built-in suites: cases only."""

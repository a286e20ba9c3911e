"""Plain data and the files that hold it."""

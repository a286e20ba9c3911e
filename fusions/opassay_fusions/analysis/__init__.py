"""What can be proved about a graph. Nothing here changes it."""

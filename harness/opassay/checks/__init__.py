"""The questions that opassay asks. Each returns findings."""

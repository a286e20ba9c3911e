"""Finds the cause of a failure: the nodes, the pass, the reason and a reproducer."""

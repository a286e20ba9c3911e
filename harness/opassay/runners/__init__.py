"""Runners produce outputs and say how they did it. They never judge."""

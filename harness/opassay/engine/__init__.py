"""Turns a request into checks, and runs them."""

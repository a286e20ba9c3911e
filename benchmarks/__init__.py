"""The scorecard. Run it from the repository's root: python -m benchmarks.scorecard"""

"""The home of graph passes, one file per pass. It has none at present."""

__all__: list[str] = []

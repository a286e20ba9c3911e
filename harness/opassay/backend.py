"""What the author of a backend imports. It does not load torch."""

from opassay.runners.protocol import Build, Placement, Refusal

__all__ = ["Build", "Placement", "Refusal"]

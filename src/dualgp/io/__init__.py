"""Model files."""

from dualgp.io.models import load, register, save

__all__ = ["load", "register", "save"]

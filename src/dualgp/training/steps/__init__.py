"""Pure training steps, one algorithm to a file."""

from dualgp.training.steps.base import AbstractStep

__all__ = ["AbstractStep"]

"""The natural-gradient step on `q(u)`."""

from dualgp.natural_gradients.step import StepInfo, natural_gradient_step, partition_variational

__all__ = ["StepInfo", "natural_gradient_step", "partition_variational"]

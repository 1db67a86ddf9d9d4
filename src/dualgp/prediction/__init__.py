"""What a fitted model says about new inputs."""

from dualgp.prediction.conditioned import ConditionedPosterior
from dualgp.prediction.fitted import AbstractFittedModel
from dualgp.prediction.joint import LatentGaussian
from dualgp.prediction.samples import FunctionSamples

__all__ = ["AbstractFittedModel", "ConditionedPosterior", "FunctionSamples", "LatentGaussian"]

"""What each input does to a fitted model or an estimator, and how much."""

from dualgp._inference.coefficients import Coefficients, coefficients
from dualgp.explanations.effects import Effect, effect, importance

__all__ = ["Coefficients", "Effect", "coefficients", "effect", "importance"]

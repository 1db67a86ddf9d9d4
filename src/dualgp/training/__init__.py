"""Training functions, and the pure steps that they run."""

from dualgp.training.fitting import fit, fit_ep, fit_lbfgs, fit_natgrads
from dualgp.training.loop import TrainingDiverged, TrainingInterrupted
from dualgp.training.monitor import Progress
from dualgp.training.optimisers import unit_free
from dualgp.training.steps import GradientStep, NaturalGradientStep
from dualgp.training.streams import StreamWarning

__all__ = [
    "GradientStep",
    "NaturalGradientStep",
    "Progress",
    "StreamWarning",
    "TrainingDiverged",
    "TrainingInterrupted",
    "fit",
    "fit_ep",
    "fit_lbfgs",
    "fit_natgrads",
    "unit_free",
]

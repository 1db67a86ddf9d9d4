"""Training functions, and the pure steps that they run."""

from dualgp._advice import StartReplacedWarning, StillImprovingWarning, TooFewInducingWarning
from dualgp.training.fitting import fit, fit_ep, fit_lbfgs, fit_natgrads
from dualgp.training.loop import TrainingDiverged, TrainingInterrupted
from dualgp.training.monitor import Progress
from dualgp.training.output_fitting import fit_outputs
from dualgp.training.row_fitting import fit_exact, fit_neighbours
from dualgp.training.sources.streams import StreamWarning
from dualgp.training.steps.gradient import GradientStep
from dualgp.training.steps.natural import NaturalGradientStep
from dualgp.training.steps.optimisers import unit_free

__all__ = [
    "GradientStep",
    "NaturalGradientStep",
    "Progress",
    "StartReplacedWarning",
    "StillImprovingWarning",
    "StreamWarning",
    "TooFewInducingWarning",
    "TrainingDiverged",
    "TrainingInterrupted",
    "fit",
    "fit_ep",
    "fit_exact",
    "fit_lbfgs",
    "fit_natgrads",
    "fit_neighbours",
    "fit_outputs",
    "unit_free",
]

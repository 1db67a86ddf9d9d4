"""Several outputs that inform one another: what `fit_outputs` returns."""

from dualgp.outputs.model import CorrelatedOutputs, OutputsGaussian, OutputsSamples

__all__ = ["CorrelatedOutputs", "OutputsGaussian", "OutputsSamples"]

"""Pictures of fits, training and calibration. Each draws on `ax` or a new one, and returns it."""

try:
    import matplotlib.pyplot  # noqa: F401
except ImportError as error:
    raise ImportError(
        "dualgp.plots needs matplotlib, which comes with the extra 'plot'. In dualgp's source "
        'folder, run: pip install ".[plot]"'
    ) from error

from dualgp.plots.diagnostics import calibration, history
from dualgp.plots.ellipses import ep_ellipse
from dualgp.plots.explanations import components, effect, importance, maps
from dualgp.plots.fits import fit, surface

__all__ = [
    "calibration",
    "components",
    "effect",
    "ep_ellipse",
    "fit",
    "history",
    "importance",
    "maps",
    "surface",
]

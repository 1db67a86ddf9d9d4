"""scikit-learn estimators: from a raw table to a fitted sparse GP, with nothing to tune."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "dualgp.estimators needs scikit-learn, which comes with the extra 'sklearn'. In dualgp's "
        'source folder, run: pip install ".[sklearn]"'
    ) from error

from dualgp.estimators.classifier import GPClassifier
from dualgp.estimators.regressor import GPRegressor

__all__ = ["GPClassifier", "GPRegressor"]

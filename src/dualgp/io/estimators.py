"""What files and summaries need of an estimator, which lives in a layer above them."""

import abc

import equinox as eqx


class AbstractSaved(abc.ABC):
    @abc.abstractmethod
    def _saved_state(self) -> dict[str, object]:
        """The attributes from which a copy can be made."""

    @abc.abstractmethod
    def _summarised(self) -> tuple[str, dict[str, object], eqx.Module]:
        """A title, what to show first by name, and the model."""

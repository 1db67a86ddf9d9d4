"""One kernel of a model at a time, as a model of its own with Gaussian noise."""

import numpy as np
import paramax
from jaxtyping import PyTree

from dualgp._initialise.slots import is_movable, unwrapped
from dualgp._numerics.arrays import current_numpy, to_device
from dualgp.gps import JointModel
from dualgp.likelihoods import Gaussian
from dualgp.parameters import Real


class Group:
    """The kernel at `index`, with the positions of its `latents` and of their `means`."""

    def __init__(self, model: JointModel, index: int):
        count, num_means = len(model.prior.kernels), len(model.prior.mean_functions)
        self.index, self.means = index, range(index % num_means, num_means, count)
        self.latents = np.arange(model.likelihood.num_latents)[index::count]
        has_noise = self.latents[-1] < model.likelihood.num_target_columns
        self.outputs = np.arange(model.likelihood.num_target_columns)[index::count]
        self.noise_field = model.likelihood.noise_field if has_noise else None

    def of(self, model: JointModel) -> JointModel:
        """Its noise is the model's own if that has any, and is otherwise free."""
        means = tuple(model.prior.mean_functions[index] for index in self.means)
        prior = model.prior._replace(kernel=model.prior.kernels[self.index], mean_function=means)
        noise = Gaussian()
        if self.noise_field is not None:
            noise = noise._replace(
                obs_stddev=self._own(getattr(model.likelihood, self.noise_field))
            )
        return model._replace(prior=prior, likelihood=noise)

    def into(self, model: JointModel, part: PyTree) -> JointModel:
        """The inverse of `of`."""
        prior, likelihood = model.prior, model.likelihood
        kernels, means = list(prior.kernels), list(prior.mean_functions)
        kernels[self.index] = part.prior.kernel
        means[self.means.start :: self.means.step] = part.prior.mean_functions
        prior = prior._replace(
            kernel=like(prior.kernel, kernels), mean_function=like(prior.mean_function, means)
        )
        if self.noise_field is not None and is_movable(
            old := getattr(likelihood, self.noise_field)
        ):
            is_own = np.isin(np.arange(old.raw.size), self.outputs) if old.raw.ndim else True
            raw = to_device(current_numpy().where(is_own, part.likelihood.obs_stddev.raw, old.raw))
            likelihood = likelihood._replace(**{self.noise_field: old._replace(raw=raw)})
        return model._replace(prior=prior, likelihood=likelihood)

    def _own(self, noise: PyTree) -> PyTree:
        """The entries of `noise` that are those of this group's outputs."""
        value = current_numpy().asarray(noise.raw if is_movable(noise) else unwrapped(noise))
        entries = self.outputs if value.ndim else ()
        if not is_movable(noise):
            return paramax.non_trainable(Real(value[entries]))
        unset = noise.unset and tuple(
            np.reshape(noise.unset, value.shape)[entries].ravel().tolist()
        )
        return noise._replace(raw=to_device(value[entries]), unset=unset)


def like(old: PyTree, parts: list) -> PyTree:
    """A tuple of `parts` if `old` is one, and otherwise the only part."""
    return tuple(parts) if isinstance(old, tuple) else parts[0]

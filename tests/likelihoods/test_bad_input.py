from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import paramax
import pytest
from likelihoods.oracles import Insensitive

from dualgp import likelihoods as lk

LATENT = SimpleNamespace(mean=np.zeros(2), variance=np.ones(2))
THREE_LATENTS = SimpleNamespace(mean=np.zeros((2, 3)), variance=np.ones((2, 3)))


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (lk.Gaussian(), [1, np.nan], "y must be finite, but found nan"),
        (lk.Gaussian(), [[1, 2]], "y has 2 columns.*num_outputs"),
        (lk.Gaussian(num_outputs=2), [[1, np.inf]], "found inf.*NaN"),
        (lk.Bernoulli(), [-1, 1], "0 or 1 for Bernoulli, but found -1.*Recode"),
        (lk.Bernoulli(), [1, 2], "0 or 1 for Bernoulli, but found 2"),
        (lk.Bernoulli(), [0.5], "found 0.5"),
        (lk.Softmax(3), [0, 3], "from 0 to 2 for Softmax, but found 3"),
        (lk.Softmax(3), np.eye(3), "y has 3 columns.*one-hot"),
        (lk.Ordinal(3), [1, 2, 3], "from 0 to 2 for Ordinal"),
        (lk.Poisson(), [-1], "whole numbers of at least 0, but found -1"),
        (lk.Poisson(), [np.inf], "found inf"),
        (lk.NegativeBinomial(), [2.5], "found 2.5.*offset"),
        (lk.Binomial(), [1, 0], "y has 1 columns.*successes, trials"),
        (lk.Binomial(), [[4, 3]], "at most the trials, but found 4"),
        (lk.Binomial(), [[0.4, 10]], "not proportions"),
        (lk.Gamma(), [0], "positive for Gamma"),
        (lk.Beta(), [0.5, 1], "strictly between 0 and 1"),
        (lk.StudentT(), [np.nan], "y must be finite"),
    ],
)
def test_impossible_targets_are_named(likelihood, y, message):
    with pytest.raises(ValueError, match=message):
        likelihood.check_targets(y)


def test_traced_targets_have_their_shape_checked():
    with pytest.raises(ValueError, match="y has 2 columns"):
        jax.eval_shape(lk.Poisson().check_targets, np.zeros((3, 2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lk.Gaussian(-1.0), "obs_stddev must be positive"),
        (lambda: lk.Gaussian([1, 2]), r"obs_stddev has shape \(2,\), but num_outputs is 1"),
        (lambda: lk.Gaussian(num_outputs=0), "num_outputs must be an integer"),
        (lambda: lk.Bernoulli("cloglog"), "link must be 'logit' or 'probit'"),
        (lambda: lk.Binomial(np.tanh), "link must be 'logit' or 'probit'"),
        (lambda: lk.Bernoulli(label_noise=0.5), "label_noise must be"),
        (lambda: lk.StudentT(0), "degrees_of_freedom must be positive"),
        (lambda: lk.StudentT(scale=[1, 2]), "scale must be one number"),
        (lambda: lk.Softmax(1), "num_classes must be an integer of at least 2"),
        (lambda: lk.Ordinal(4, gaps=[1.0]), "4 classes have 2 gaps"),
        (lambda: lk.Ordinal(3, gaps=[-1.0]), "gaps must be positive"),
        (lambda: lk.Softmax(3)(LATENT), r"needs both to be \(rows, 3\)"),
        (lambda: lk.Softmax(3).log_tilted([0], [[0] * 3], [[1] * 3]), "needs one latent"),
        (lambda: lk.Poisson().log_tilted([0], [0], [1], power=0), "power must be positive"),
        (lambda: lk.Poisson()(LATENT).log_prob([1, 2, 3]), "y has 3 rows"),
        (lambda: lk.Poisson()(LATENT).log_prob([1, -2]), "found -2"),
        (lambda: lk.Poisson()(LATENT).interval(95), "level must be between 0 and 1"),
        (lambda: lk.Poisson().expected_log_likelihood([0], [0], [-1]), "variance must be at least"),
        (lambda: lk.Binomial()(LATENT, trials=[1, 2, 3]), "trials has shape"),
        (lambda: lk.Binomial()(LATENT, trials=2.5), "trials must be whole numbers"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Insensitive()(LATENT).mean, "conditional_mean"),
        (lambda: Insensitive()(LATENT).interval(), "conditional_cdf"),
        (lambda: Insensitive()(LATENT).sample(jax.random.key(0)), "conditional_sample"),
    ],
)
def test_a_missing_hook_is_named(call, message):
    with pytest.raises(NotImplementedError, match=f"Insensitive needs a method {message}"):
        call()


def test_questions_with_no_answer_are_refused():
    with pytest.raises(TypeError, match="no classes"):
        _ = lk.Binomial()(LATENT).probs
    with pytest.raises(TypeError, match="no order"):
        lk.Softmax(3)(THREE_LATENTS).interval()


@pytest.mark.parametrize("y", [[True, False], np.array([[1], [0]]), pd.Series([1, 0])])
def test_labels_in_any_container_give_the_same_answer(y):
    np.testing.assert_allclose(lk.Bernoulli()(LATENT).log_prob(y), np.log([0.5, 0.5]))


@pytest.mark.parametrize("num_classes", [2, 5])
def test_ordinal_classes_start_equally_likely(num_classes):
    cutpoints = jax.jit(lambda m: paramax.unwrap(m).cutpoints)(lk.Ordinal(num_classes))
    np.testing.assert_allclose(
        1 / (1 + np.exp(-cutpoints)), np.arange(1, num_classes) / num_classes
    )

import dataclasses
import re
from xml.etree import ElementTree

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest

import dualgp as gp
from dualgp.parameters import PositiveReal, SigmoidBounded


@pytest.fixture(scope="module")
def q():
    lengthscale = PositiveReal([0.5, 2.0], prior=gp.priors.LogNormal(0.0, 1.0))
    kernel = gp.kernels.RBF(lengthscale, SigmoidBounded(1.5, 1, 4)) + gp.kernels.Polynomial(
        degree=3
    )
    model = gp.gps.Prior(kernel) * gp.likelihoods.StudentT(4.0, 0.25)
    Z = np.linspace(-3, 3, 100).reshape(50, 2)
    q = gp.variational_families.WhitenedVariationalGaussian(model, Z)
    return gp.freeze(q, lambda q: q.model.likelihood.degrees_of_freedom)


def cells(summary):
    lines = [re.split(r"\s{2,}", line.strip()) for line in str(summary).splitlines()]
    return {name: rest for name, *rest in lines}


def test_values_constraints_priors_and_status(q):
    summary = gp.summary(q)
    table = cells(summary)
    assert repr(summary) == str(summary)
    prior = "LogNormal(loc=0.0, scale=1.0)"
    assert table["lengthscale"] == ["[0.5, 2]", "positive", prior, "trainable"]
    assert table["degrees_of_freedom"] == ["4", "positive", "frozen"]
    assert table["inducing_inputs"] == ["shape (50, 2), -3 to 3", "none", "trainable"]
    assert table["variational_root_covariance"][1] == "lower triangular"
    assert table["kernels[1]"] == ["Polynomial(degree=3)"]
    row = summary.rows["model.prior.kernel.kernels[0].variance"]
    assert (row.value, row.constraint) == (pytest.approx(1.5), "between 1 and 4")


def test_an_unwrapped_model_has_the_same_values(q):
    wrapped, bare = gp.summary(q).rows, gp.summary(eqx.filter_jit(paramax.unwrap)(q)).rows
    assert list(bare) == list(wrapped)
    for name, row in bare.items():
        np.testing.assert_array_equal(row.value, wrapped[name].value)


def test_a_network_is_one_row():
    shapes = eqx.filter_eval_shape(eqx.nn.MLP, 2, 3, 100, 1, key=jax.random.key(0))
    network = jax.tree.map(lambda x: np.ones(x.shape) if hasattr(x, "shape") else x, shapes)
    kernel = gp.kernels.Deep(gp.kernels.RBF(), network)
    for model, status in [
        (kernel, "trainable"),
        (gp.freeze(kernel, lambda k: k.network.layers[0]), "partly frozen"),
        (gp.freeze(kernel, lambda k: k.network), "frozen"),
        (eqx.tree_at(lambda k: k.network, kernel, replace_fn=paramax.NonTrainable), "frozen"),
    ]:
        assert cells(gp.summary(model))["network"] == ["MLP, 603 weights", status]


def test_other_wrappers_and_broken_values():
    kernel = gp.kernels.RBF(paramax.Parameterize(jnp.exp, np.zeros(20)))
    assert cells(gp.summary(kernel))["lengthscale"][0] == "shape (20,), all 1"
    assert "fn=exp" in gp.summary(kernel).rows["lengthscale"].constraint
    broken = eqx.tree_at(lambda k: k.lengthscale, kernel, np.r_[np.nan, np.arange(19.0)])
    assert cells(gp.summary(broken))["lengthscale"][0] == "shape (20,), 0 to 18, 1 not finite"
    assert cells(gp.summary(PositiveReal(2.0)))["value"] == ["2", "positive", "trainable"]


def test_users_text_stays_text():
    @dataclasses.dataclass(frozen=True)
    class Odd:
        log_prob = abs

        def __repr__(self):
            return "<b>a & b</b>\n\x1b[2J"

    summary = gp.summary(gp.kernels.Constant(PositiveReal(1.0, prior=Odd())))
    page = ElementTree.fromstring(summary._repr_html_())
    assert page.find(".//b") is None
    assert r"<b>a & b</b> \x1b[2J" in page.itertext()
    assert len(str(summary).splitlines()) == 4


def test_the_pair_from_training_is_explained(q):
    with pytest.raises(TypeError, match="returns a pair"):
        gp.summary((q, np.zeros(3)))

import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
import pytest
from fitting_helpers import BATCH, NUM_ROWS, arrays, assert_same, model, natgrads, no_compiles

import dualgp as gp
from dualgp.training.sources.batches import shuffled
from dualgp.training.sources.shuffling import seed_of


def test_the_compile_counter_counts():
    with pytest.raises(AssertionError), no_compiles():
        jax.jit(lambda x: x + 1)(1.0)


def test_similar_fits_do_not_compile():
    def fit(rate=0.01, **changes):
        objective = lambda q, data: -gp.objectives.dual_elbo(q, data)  # noqa: E731
        options = {"optim": optax.adam(rate), "objective": objective, "key": jax.random.key(0)}
        return natgrads(**options | changes)

    first, other_key = fit(), jax.random.key(1)
    with no_compiles():
        assert_same(fit(), first)
        assert len(fit(num_iters=3000)[1]) == 3000
        changed = [
            fit(train_data=gp.Dataset(*arrays(seed=1))),
            fit(natgrad_lr=1),
            fit(rate=0.05),
            fit(key=other_key),
            fit(model=first[0]),
        ]
    assert not any(np.allclose(history, first[1]) for _, history in changed)


def test_vmap_over_keys_equals_separate_fits():
    X, y = arrays(num_rows=1600)
    joint = gp.gps.Prior(gp.kernels.RBF(lengthscale=0.3)) * gp.likelihoods.Bernoulli()
    q = gp.variational_families.DualVariationalGaussian(joint, np.linspace(-3, 3, 50))
    data, keys = gp.Dataset(X, y > 0), jax.random.split(jax.random.key(0), 8)

    def fit(key):
        return natgrads(model=q, train_data=data, batch_size=256, key=key)[1]

    together = np.asarray(jax.vmap(fit)(keys))
    assert_same(together, np.stack([fit(key) for key in keys]), 1e-9)
    assert len(set(together[:, -1])) == 8


def test_a_fit_under_jit_equals_the_eager_one():
    X, y = arrays()
    closed_over = gp.Dataset(X, y)

    def fit(data):
        rate = optax.linear_schedule(0.5, 0.1, 10)
        optim = optax.adam(optax.cosine_decay_schedule(0.05, 20))
        return natgrads(train_data=data, natgrad_lr=rate, optim=optim, verbose=True)

    expected = fit(closed_over)
    assert_same(jax.jit(lambda: fit(closed_over))(), expected, 1e-9)
    assert_same(jax.jit(lambda X, y: fit(gp.Dataset(X, y)))(X, y), expected, 1e-9)


def test_what_needs_the_host_is_refused_under_jit():
    mesh = jax.make_mesh((1,), ("rows",))
    stream = {"train_data": [arrays()], "n_total": NUM_ROWS}
    for options in ({"callback": print}, {"mesh": mesh}, stream):
        with pytest.raises(ValueError, match="cannot run under jit"):
            jax.jit(lambda options=options: natgrads(**options))()


def test_the_public_step_in_a_scan_equals_fit_natgrads():
    source = shuffled(gp.Dataset(*arrays()), seed_of(None), BATCH)
    step = gp.training.NaturalGradientStep(
        model(), source.example, start_from=gp.Dataset(*arrays())
    )

    @jax.jit
    def run(state):
        batches = jax.vmap(source.batches.at)(jnp.arange(20))
        state, info = jax.lax.scan(lambda state, batch: step(state, batch), state, batches)
        return step.model(state), info.loss

    assert_same(run(step.init()), natgrads(), 1e-9)


def test_a_frozen_parameter_is_untouched_by_weight_decay():
    q = model(kernel=gp.kernels.RBF(lengthscale=paramax.non_trainable(jnp.array(0.7))))
    fitted, _ = natgrads(model=q, optim=optax.adamw(0.05, weight_decay=0.5))
    before, after = q.model.prior.kernel, fitted.model.prior.kernel
    assert_same(after.lengthscale, before.lengthscale)
    assert paramax.unwrap(after.variance) != paramax.unwrap(before.variance)


@pytest.mark.parametrize("bad", [-0.1, 1.5, np.nan])
def test_a_schedule_is_checked_over_its_whole_range(bad):
    def schedule(iteration):
        return jnp.where(iteration == 5000, bad, 0.1)

    def fit():
        return natgrads(natgrad_lr=schedule, num_iters=5001)

    for call in (fit, jax.jit(fit)):
        with pytest.raises(ValueError, match=r"natgrad_lr schedule must be between.*\[5000\]"):
            call()


def breaking(at, jump):
    """Gradient descent, until one update moves every parameter by `jump`."""

    def update(gradient, count, params):
        return jax.tree.map(lambda g: jnp.where(count == at, jump, -1e-5 * g), gradient), count + 1

    return optax.GradientTransformation(lambda params: jnp.zeros((), int), update)


@pytest.mark.parametrize("jump", [np.nan, -1e4])
@pytest.mark.parametrize("options", [{}, {"callback": id, "check_every": 1}, {"num_iters": 7}])
def test_divergence_hands_over_the_last_finite_model(jump, options):
    expected, losses = natgrads(optim=breaking(99, jump), num_iters=6)
    _, one_more = natgrads(optim=breaking(99, jump), num_iters=7)
    with pytest.raises(gp.TrainingDiverged, match=r"at iteration 7\. .*learning rate") as caught:
        natgrads(optim=breaking(6, jump), **options)
    assert caught.value.iteration == 7
    assert_same((caught.value.model, caught.value.history), (expected, one_more))
    assert_same(losses, np.asarray(one_more)[:6])


def test_a_start_that_cannot_be_evaluated_says_so():
    X, y = arrays()
    data = gp.Dataset(X, 1e200 * y)
    with pytest.raises(gp.TrainingDiverged, match=r"iteration 0\. The starting model") as caught:
        natgrads(train_data=data)
    assert_same(caught.value.model, gp.initialise(model(), data))


def test_no_iterations_return_the_start():
    fitted, history = natgrads(num_iters=0)
    assert history.shape == (0,)
    assert_same(fitted, gp.initialise(model(), gp.Dataset(*arrays())), 1e-9)

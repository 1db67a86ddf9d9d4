"""The simulated problems of starts.py. They need only NumPy and SciPy, so suit any release."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special, stats

REPEATS = 3  # Consecutive problems that share a structure, and so their compiled code.
TEST_ROWS = 500
FEATURES = 1024
CLASSES = {"Ordinal": 5, "Softmax": 3}
ADDITIVE = "Gaussian", "StudentT"
UNUSED = 1e3  # The lengthscale, in spans, of a column that does not matter.

# Each is a deck of 100 cards, shuffled and dealt to 100 structures, so that no rare case is missed.
METHODS = {
    "fit_lbfgs": {20: 3, 60: 4, 200: 9, 500: 7, 2000: 4, 20_000: 1},
    "fit_natgrads": {20: 2, 60: 3, 200: 7, 500: 4},
    "fit_natgrads, batches": {500: 4, 2000: 8, 20_000: 3},
    "fit": {20: 1, 60: 2, 200: 5, 500: 3},
    "fit_ep": {20: 1, 60: 2, 200: 4, 500: 3, 2000: 1},
    "fit_exact": {20: 2, 60: 4, 200: 5, 500: 1},
    "fit_neighbours": {500: 4, 2000: 2, 20_000: 1},
}
LIKELIHOODS = {
    "Gaussian": 40,
    "StudentT": 10,
    "Bernoulli": 10,
    "Poisson": 12,
    "NegativeBinomial": 6,
    "Gamma": 6,
    "Beta": 5,
    "Binomial": 5,
    "Ordinal": 3,
    "Softmax": 3,
}
KERNELS = {
    "RBF": 28,
    "Matern12": 8,
    "Matern32": 14,
    "Matern52": 14,
    "RationalQuadratic": 9,
    "Periodic": 9,
    "Linear": 6,
    "RBF + Periodic": 6,
    "Matern32 + Linear": 6,
}
MEANS = {"Zero": 25, "Constant": 55, "Linear": 20}
COLUMNS = {1: 25, 2: 23, 3: 15, 8: 20, 20: 11, 100: 6}
INDUCING = {16: 30, 32: 50, 64: 20}


@dataclass(frozen=True)
class Structure:
    method: str
    likelihood: str
    kernel: str
    mean: str
    rows: int
    columns: int
    inducing: int | None


@dataclass(frozen=True)
class Problem:
    """The three sets of true parameters are keywords of dualgp's classes, in the data's units."""

    structure: Structure
    description: str
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    kernels: dict[str, dict]  # The terms of a sum, by class.
    mean: dict
    likelihood: dict


def structure(seed, index):
    hand, card = divmod(index // REPEATS, 100)
    rng = np.random.default_rng([seed, 0, hand])

    def deal(counts):
        deck = [value for value, count in counts.items() for _ in range(count)]
        return deck[rng.permutation(100)[card]]

    method, rows = deal({(m, n): c for m, sizes in METHODS.items() for n, c in sizes.items()})
    likelihood, kernel, mean, columns, inducing = map(
        deal, (LIKELIHOODS, KERNELS, MEANS, COLUMNS, INDUCING)
    )
    if rows == 20_000 and method != "fit_natgrads, batches":  # Too slow otherwise.
        likelihood, columns = "Gaussian", min(columns, 3)
    if "Periodic" in kernel:
        columns = 2 if (kernel, columns) == ("Periodic", 2) else 1
    if likelihood == "Softmax":  # One level for all the classes would change nothing.
        mean, method = "Zero", "fit_lbfgs" if method == "fit_ep" else method

    # The rest keeps a fit to seconds.
    if method != "fit_natgrads, batches":
        if likelihood != "Gaussian":
            most = {"fit_exact": 60, "fit_neighbours": 200, "fit_ep": 200}
            rows, inducing = min(rows, most.get(method, 500)), min(inducing, 32)
        if columns > 3:
            rows = min(rows, 2000 if columns < 100 else 500)
    if rows <= 60 or (rows, method) == (20_000, "fit_lbfgs"):
        inducing = 16
    if method in ("fit_exact", "fit_neighbours"):
        inducing = None
    return Structure(method, likelihood, kernel, mean, rows, columns, inducing)


def problem(seed, index):
    """Depends on nothing but its arguments. Labels that lack a class are drawn again."""
    form, rng = structure(seed, index), np.random.default_rng([seed, 1, index])
    while True:
        drawn = _draw(form, rng)
        if len(np.unique(drawn.y[:, 0])) >= CLASSES.get(form.likelihood, 2):
            return drawn


def _log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def _draw(form, rng):
    D, additive = form.columns, form.likelihood in ADDITIVE
    # Far from the origin a linear kernel's functions are huge, which only additive noise can bear.
    reach = (1e3 if additive else 2) if "Linear" in form.kernel else 1e5
    U, span, origin = _inputs(rng, form.rows + TEST_ROWS, D, reach)
    X = origin + span * U
    few = D > 2 and rng.random() < (0.3 if D < 20 else 0.7)
    active = rng.permutation(D) < (rng.integers(1, min(D, 5)) if few else D)

    unit, level = _target_units(rng, form)
    size = unit * (1.0 if additive else _log_uniform(rng, 0.5, 2.5))
    latents = CLASSES["Softmax"] if form.likelihood == "Softmax" else 1
    f, kernels, notes = np.zeros((len(X), latents)), {}, []
    for name in form.kernel.split(" + "):
        stddev = size * (_log_uniform(rng, 0.3, 1.5) if kernels else 1.0)
        if name == "Linear":
            spread = X.var(0) if additive else np.mean(X**2, 0)
            variance = stddev**2 / (active.sum() * spread)
            f += X @ (rng.normal(size=(D, latents)) * (active * variance**0.5)[:, None])
            kernels[name] = {"variance": np.where(active, variance, variance / UNUSED**2)}
            continue
        if name == "Periodic":
            period = _log_uniform(rng, max(0.02, 4 / form.rows ** (1 / D) / D), 0.5, D)
            lengthscale = _log_uniform(rng, 0.25, 2, D)
            angle, radius = 2 * np.pi * U / period, 0.5 / lengthscale
            inputs = np.hstack([radius * np.cos(angle), radius * np.sin(angle)])
            given = {"lengthscale": lengthscale, "period": period * span}
            notes.append(f"{1 / period.min():.3g} cycles")
        else:
            lengthscale = _lengthscales(rng, form, active)
            inputs = (U / lengthscale)[:, active]
            given = {"lengthscale": lengthscale * span}
            if name == "RationalQuadratic":
                given["alpha"] = _log_uniform(rng, 0.3, 5)
            notes.append(f"shortest lengthscale {lengthscale.min():.2g} spans")
        f += stddev * _function(rng, name, inputs, latents, given.get("alpha"))
        kernels[name] = given | {"variance": stddev**2}

    mean = {"constant": level} if form.mean == "Constant" else {}
    if form.mean == "Linear":
        slopes = active * rng.normal(size=D) * size / active.sum() ** 0.5
        slopes *= _log_uniform(rng, 1, 30 if additive else 3)
        f += ((U - 0.5) @ slopes)[:, None]
        mean = {"weights": slopes / span, "bias": level - slopes @ (origin / span + 0.5)}
    y, likelihood = _observe(rng, form.likelihood, f + level, unit)

    notes += [f"signal {size:.2g}", f"level {level:.2g}"]
    notes += [f"{key} {value:.2g}" for key, value in likelihood.items() if np.ndim(value) == 0]
    description = (
        f"{form.method}; {form.likelihood}, {form.kernel}, {form.mean} mean; {form.rows} x {D}"
        + (f" ({active.sum()} used)" if few else "")
        + (f", M = {form.inducing}" if form.inducing else "")
        + f"; spans {span.min():.1g} to {span.max():.1g}, "
        + f"origins within {np.max(abs(origin) / span):.1g} spans; {', '.join(notes)}"
    )
    y, n = y.reshape(len(X), -1).astype(float), form.rows
    return Problem(form, description, X[:n], y[:n], X[n:], y[n:], kernels, mean, likelihood)


def _inputs(rng, rows, columns, reach):
    """Even, bell-shaped and skewed columns from 0 to 1, and a span and an origin for each."""
    size = rows, columns
    shapes = rng.uniform(size=size), rng.normal(size=size), rng.gamma(2.0, size=size)
    U = np.choose(rng.choice(3, columns, p=[0.6, 0.25, 0.15]), shapes)
    U = (U - U.min(0)) / np.ptp(U, axis=0)
    if rng.random() < 0.15:  # A table that is already scaled.
        return U, np.full(columns, 4.0), np.full(columns, -2.0)
    span = _log_uniform(rng, 1e-4, 1e8, columns)
    distance = rng.choice([-1, 0, 0, 1, 1], columns) * _log_uniform(rng, 0.5, reach, columns)
    return U, span, span * distance


def _target_units(rng, form):
    """The unit of f, and its level."""
    unit = 1.0
    if form.likelihood in ADDITIVE:
        unit = 1.0 if rng.random() < 0.15 else _log_uniform(rng, 1e-5, 1e6)
        level = unit * rng.choice([-1, 0, 1, 1]) * _log_uniform(rng, 1, 1e5)
    else:
        counts = -1.5, 8
        limits = {"Poisson": counts, "NegativeBinomial": counts, "Gamma": (-12, 14)}
        level = rng.uniform(*limits.get(form.likelihood, (-2, 2)))
    return unit, 0.0 if form.mean == "Zero" else level


def _lengthscales(rng, form, active):
    """In spans. Most are long enough to be resolved, for otherwise any start does as well."""
    used, points = active.sum(), form.inducing or form.rows
    resolved = max(0.01, 0.25 * used**0.5 * points ** (-1 / used))
    shortest = 0.01 if rng.random() < 0.15 else resolved
    typical = _log_uniform(rng, shortest, 2 * used**0.5)
    lengthscale = np.maximum(0.01, typical * _log_uniform(rng, 0.5, 2, len(active)))
    return np.where(active, lengthscale, UNUSED)


def _function(rng, kernel, inputs, latents, alpha):
    """Draws with variance and lengthscales of 1, from random Fourier features."""
    frequencies = rng.normal(size=(inputs.shape[1], FEATURES))
    if nu := {"Matern12": 0.5, "Matern32": 1.5, "Matern52": 2.5}.get(kernel):
        frequencies /= rng.gamma(nu, 1 / nu, FEATURES) ** 0.5
    elif alpha:
        frequencies *= rng.gamma(alpha, 1 / alpha, FEATURES) ** 0.5
    features = np.cos(inputs @ frequencies + rng.uniform(0, 2 * np.pi, FEATURES))
    return features @ rng.normal(size=(FEATURES, latents)) * (2 / FEATURES) ** 0.5


def _observe(rng, likelihood, latents, unit):
    """The targets, and the likelihood's parameters."""
    f, n = latents[:, 0], len(latents)
    noise = unit * _log_uniform(rng, 0.01, 1.5)
    match likelihood:
        case "Gaussian":
            return f + noise * rng.normal(size=n), {"obs_stddev": noise}
        case "StudentT":
            nu = _log_uniform(rng, 2, 10)
            return f + noise * rng.standard_t(nu, n), {"degrees_of_freedom": nu, "scale": noise}
        case "Bernoulli":
            return f + rng.normal(size=n) > 0, {}
        case "Poisson":
            return rng.poisson(np.exp(f)), {}
        case "NegativeBinomial":
            c = _log_uniform(rng, 0.7, 50)
            return rng.poisson(rng.gamma(c, np.exp(f) / c)), {"concentration": c}
        case "Gamma":
            c = _log_uniform(rng, 0.7, 200)
            return rng.gamma(c, np.exp(f) / c), {"concentration": c}
        case "Beta":
            c = _log_uniform(rng, 5, 500)
            y = rng.beta(c * special.expit(f), c * special.expit(-f))
            return y.clip(1e-12, 1 - 1e-12), {"concentration": c}
        case "Binomial":
            trials = rng.integers(1, _log_uniform(rng, 3, 1000), n, endpoint=True)
            return np.c_[rng.binomial(trials, special.expit(f)), trials], {}
        case "Ordinal":
            gaps = _log_uniform(rng, 0.5, 3, CLASSES["Ordinal"] - 2)
            cutpoints = np.cumsum(np.r_[rng.normal() - gaps.sum() / 2, gaps])
            y = np.searchsorted(cutpoints, f + rng.logistic(size=n))
            return y, {"first_cutpoint": cutpoints[0], "gaps": gaps}
        case "Softmax":
            return np.argmax(latents + rng.gumbel(size=latents.shape), axis=1), {}


def constant_loss(problem):
    """Nats a row of the best model in which f is one number: 0, if the mean is `Zero`."""
    name, has_level = problem.structure.likelihood, problem.structure.mean != "Zero"
    y, trials = problem.y[:, 0], problem.y[:, -1]
    if name == "Softmax":
        return float(np.log(CLASSES[name]))
    if name == "Ordinal":  # The cutpoints can match any frequencies.
        return float(stats.entropy(np.bincount(y.astype(int))))
    unit = 1.0
    if name in ADDITIVE:
        y = y - has_level * y.mean()
        unit = np.mean(y**2) ** 0.5
        y = y / unit
    mu, p = np.exp, special.expit
    log_density, start = {
        "Gaussian": (lambda f, s: stats.norm.logpdf(y, f, s), [0, 0]),
        "StudentT": (lambda f, s, nu: stats.t.logpdf(y, nu, f, s), [0, -0.5, 1.5]),
        "Bernoulli": (lambda f: special.log_ndtr((2 * y - 1) * f), [0]),
        "Poisson": (lambda f: stats.poisson.logpmf(y, mu(f)), [0]),
        "NegativeBinomial": (lambda f, c: stats.nbinom.logpmf(y, c, c / (c + mu(f))), [0, 0]),
        "Gamma": (lambda f, c: stats.gamma.logpdf(y, c, scale=mu(f) / c), [0, 0]),
        "Beta": (lambda f, c: stats.beta.logpdf(y, c * p(f), c * p(-f)), [0, 1]),
        "Binomial": (lambda f: stats.binom.logpmf(y, trials, p(f)), [0]),
    }[name]
    if name in ("Poisson", "NegativeBinomial", "Gamma"):
        start[0] = np.log(y.mean())

    def loss(x):  # The level, then logarithms, which stop before rounding errors could be fitted.
        return -np.mean(log_density(has_level * x[0], *np.exp(np.minimum(x[1:], 15))))

    simplex = np.vstack([start, start + 0.5 * np.eye(len(start))])
    best = optimize.minimize(
        loss, start, method="Nelder-Mead", options={"initial_simplex": simplex}
    )
    return float(best.fun + np.log(unit))

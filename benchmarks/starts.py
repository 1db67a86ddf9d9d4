"""Fits from the default start against fits from the true parameters: see README.md."""

import argparse
import functools
import itertools
import json
import operator
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from problems import CLASSES, LIKELIHOODS, METHODS, REPEATS, constant_loss, problem, structure
from report import markdown

MARGIN = 0.05  # Nats a row by which the default start may end above the true one,
ALLOWANCE = 0.01  # and above the constant model, as some optimisers never settle.
BATCH_SIZE = 128
ROW_MODELS = "fit_exact", "fit_neighbours"  # Release 0.1 has neither.
CURRENT, OLD = "current", "0.1"


def load_dualgp():
    import jax

    import dualgp

    jax.config.update("jax_enable_x64", True)
    return dualgp


def release():
    return CURRENT if hasattr(load_dualgp(), "fit_exact") else OLD


def build(problem, start):
    """The untrained model, from the "default" start or the "true" one."""
    gp, form = load_dualgp(), problem.structure

    def part(module, name, truth, **required):
        return getattr(module, name)(**required | (truth if start == "true" else {}))

    terms = (part(gp.kernels, name, truth) for name, truth in problem.kernels.items())
    needs_weights = form.mean == "Linear" and release() == OLD
    weights = {"weights": np.zeros(form.columns)} if needs_weights else {}
    mean = part(gp.mean_functions, form.mean, problem.mean, **weights)
    classes = {"num_classes": CLASSES[form.likelihood]} if form.likelihood in CLASSES else {}
    likelihood = part(gp.likelihoods, form.likelihood, problem.likelihood, **classes)
    model = gp.gps.Prior(functools.reduce(operator.add, terms), mean) * likelihood
    if form.method in ROW_MODELS:
        return model
    name = "WhitenedVariationalGaussian" if form.method == "fit" else "DualVariationalGaussian"
    Z = gp.inducing.kmeans(problem.X, form.inducing)
    return getattr(gp.variational_families, name)(model, Z)


def train(problem, start, **options):
    """The trained model and its history."""
    gp = load_dualgp()
    function, _, batches = problem.structure.method.partition(", ")
    given = {"model": build(problem, start), "train_data": gp.Dataset(problem.X, problem.y)}
    given |= {"batch_size": BATCH_SIZE} if batches else {}
    given |= {"keep_given": True} if start == "true" else {}
    return getattr(gp, function)(**given | {"verbose": False} | options)


def score(problem, q, history):
    gp = load_dualgp()
    if problem.structure.method in ("fit_ep", *ROW_MODELS):
        loss = history[-1]
    else:
        loss = -gp.objectives.elbo(q, gp.Dataset(problem.X, problem.y))
    density = np.asarray(q.predict_y(problem.X_test).log_prob(problem.y_test))
    return {"loss": float(loss) / len(problem.X), "NLPD": -float(density.mean())}


def measure(problem, start):
    began = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            q, history = train(problem, start)
            result = score(problem, q, history) | {"iterations": len(history)}
            if not np.isfinite(result["loss"]) or np.isnan(result["NLPD"]):
                result["error"] = f"loss {result['loss']}, NLPD {result['NLPD']}"
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"}
    said = list(dict.fromkeys(str(warning.message) for warning in caught))
    return result | {"seconds": round(time.perf_counter() - began, 2), "warnings": said}


def read(paths):
    """Fits by seed, problem, release and start. A later line replaces an earlier one."""
    lines = (json.loads(line) for path in paths for line in path.read_text().splitlines())
    return {(fit["seed"], fit["problem"], fit["release"], fit["start"]): fit for fit in lines}


def run(options):
    if options.source:
        if not (options.source / "dualgp").is_dir():
            sys.exit(f"{options.source} has no dualgp package. Give a checkout's src directory.")
        sys.path.insert(0, str(options.source))
    import jax

    seed, version = options.seed, release()
    shard, shards = map(int, options.shard.split("/"))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.touch()
    done, compiled = read([options.output]), None
    starts = ["default"] if version == OLD else options.starts
    for index in itertools.chain(*options.problems):
        form = structure(seed, index)
        if index // REPEATS % shards != shard or (version == OLD and form.method in ROW_MODELS):
            continue
        if not (left := [start for start in starts if (seed, index, version, start) not in done]):
            continue
        if form != compiled:
            jax.clear_caches()  # Otherwise the process runs out of memory maps.
            compiled = form
        drawn = problem(seed, index)
        facts = {"constant": constant_loss(drawn), "description": drawn.description}
        facts |= {"method": form.method, "likelihood": form.likelihood}
        for start in left:
            labels = {"seed": seed, "problem": index, "release": version, "start": start}
            line = json.dumps(labels | measure(drawn, start) | facts)
            with options.output.open("a") as file:
                file.write(line + "\n")
            print(line, file=sys.stderr)


def passes(fit, true):
    return "error" not in fit and "error" not in true and fit["loss"] <= true["loss"] + MARGIN


def is_worse_than_constant(fit):
    return "error" not in fit and fit["loss"] > fit["constant"] + ALLOWANCE


def rate(pairs):
    passed = sum(passes(*pair) for pair in pairs)
    return f"{passed} of {len(pairs)} ({passed / len(pairs):.1%})" if pairs else "-"


def summary_row(version, pairs):
    both = [(fit, true) for fit, true in pairs if "error" not in fit and "error" not in true]
    excess = [fit["NLPD"] - true["NLPD"] for fit, true in both] or [np.nan]
    return {
        "release": version,
        "pass": rate(pairs),
        "worse than constant": str(sum(is_worse_than_constant(fit) for fit, _ in pairs)),
        "errors": str(sum("error" in fit for fit, _ in pairs)),
        "errors from the true start": str(sum("error" in true for _, true in pairs)),
        "excess NLPD, median": f"{np.median(excess):.3f}",
        "90th percentile": f"{np.quantile(excess, 0.9):.3f}",
    }


def failure_row(fit, true):
    def cell(fit):
        return fit.get("error") or f"{fit['loss']:.5g} ({fit['NLPD']:.4g})"

    faults = {"behind": not passes(fit, true), "worse than constant": is_worse_than_constant(fit)}
    return {
        "seed": str(fit["seed"]),
        "problem": str(fit["problem"]),
        "fault": ", ".join(fault for fault, applies in faults.items() if applies),
        "default loss (NLPD)": cell(fit),
        "true loss (NLPD)": cell(true),
        "constant": f"{fit['constant']:.5g}",
        "warned": "yes" if fit["warnings"] else "no",
        "description": fit["description"],
    }


def report(options):
    fits, pairs, unpaired = read(options.files), {CURRENT: [], OLD: []}, 0
    for (seed, index, version, start), fit in sorted(fits.items()):
        true = fits.get((seed, index, CURRENT, "true"))
        if true is None:
            unpaired += 1
        elif true["description"] != fit["description"]:
            sys.exit(f"The files disagree on what problem {index} of seed {seed} is.")
        elif start == "default":
            pairs[version].append((fit, true))

    def row(label, key, values):
        chosen = {v: [pair for pair in pairs[v] if pair[0][key] in values] for v in pairs}
        return {"problems": label} | {version: rate(chosen[version]) for version in pairs}

    shared = [method for method in METHODS if method not in ROW_MODELS]
    rates = [row("all", "method", METHODS), row("shared with 0.1", "method", shared)]
    rates += [row(name, "method", [name]) for name in METHODS]
    rates += [row(name, "likelihood", [name]) for name in LIKELIHOODS]
    print(markdown([summary_row(*item) for item in pairs.items() if item[1]]), end="\n\n")
    print(markdown(rates))
    if unpaired:
        print(f"\n{unpaired} fits are left out, as they have no fit from the true start.")
    for version in options.failures:
        failed = [p for p in pairs[version] if not passes(*p) or is_worse_than_constant(p[0])]
        print(f"\nFailures, {version}: {len(failed)}\n")
        print(markdown([failure_row(*pair) for pair in failed]))


def indices(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = parser.add_subparsers(dest="task", required=True)
    add = tasks.add_parser("run").add_argument
    add("--seed", type=int, default=0)
    add("--problems", nargs="+", type=indices, default=[range(300)], help="such as 0:30 41 57")
    add("--starts", nargs="+", choices=["default", "true"], default=["default", "true"])
    add("--output", type=Path, default=Path(__file__).parent / "results" / "starts.jsonl")
    add("--shard", default="0/1", help="0/2 and 1/2 split the problems between two processes")
    add("--source", type=Path, help="the src directory of another checkout of dualgp")
    add = tasks.add_parser("report").add_argument
    add("files", nargs="+", type=Path)
    add("--failures", nargs="*", choices=[CURRENT, OLD], default=[CURRENT], help="whose to list")
    options = parser.parse_args()
    globals()[options.task](options)

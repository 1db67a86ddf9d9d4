"""The benchmarks. Each runs its cases and returns its tables as Markdown."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
from cases import TABLES, Arrays, Case, read_fashion, read_table, standardise, with_initial_values
from harness import THREADS, VARIANTS, Harness, Result, fastest
from report import (
    cell,
    difference,
    markdown,
    memory_row,
    plot_curves,
    product_rate,
    ratio,
    speed_row,
)

SHAPES = [
    Case("small", 1600, 2, 50, 256, iterations=50),
    Case("small-medium", 8000, 4, 128, 512, iterations=10),
    Case("medium", 20_000, 8, 256, 1024, iterations=4),
    Case("medium-large", 50_000, 16, 384, 1536, "gaussian", iterations=2),
    Case("large", 100_000, 8, 512, 2048, "gaussian", iterations=2),
    Case("images", 10_000, 784, 100, 200, "softmax", latents=10, iterations=4),
]
KERNELS = ["Matern12", "Matern32", "Matern52", "RationalQuadratic", "Periodic", "Linear"]
KERNELS += ["Polynomial", "RBF+Constant", "RBF+White", "RBF*Matern32", "Deep"]
LATENTS = {"softmax": 5, "heteroscedastic": 2, "outputs": 3}
LIKELIHOODS = ["gaussian", "logit", "binomial", "poisson", "negative_binomial", "student_t"]
LIKELIHOODS += ["gamma", "beta", "ordinal", *LATENTS]
BASE = Case("base")
CORNERS = [
    Case("D=1", columns=1),
    Case("D=784", columns=784, iterations=2),
    Case("M=16", inducing=16, iterations=20),
    Case("N=100", rows=100, inducing=32, batch=100, iterations=20),
    Case("N=1e6", rows=1_000_000),
    Case("M=2048", inducing=2048, iterations=1, stretch=3),
]
FEATURES = [
    BASE,
    Case("import", task="import"),
    *(Case(name, kernel=name) for name in KERNELS),
    *(Case(name, likelihood=name, latents=LATENTS.get(name, 1)) for name in LIKELIHOODS),
    *(Case(name, family=name) for name in ("dual", "moment", "whitened")),
    Case("adam", family="whitened", trainer="adam"),
    Case("objective", trainer="objective"),
    Case("eager-elbo", rows=1000, task="eager_elbo"),
    Case("eager-predict", task="eager_predict"),
    Case("sample", likelihood="gaussian", task="sample"),
    *CORNERS,
]


def choose(cases: list[Case], options: Namespace) -> list[Case]:
    names = [case.name for case in cases]
    if unknown := set(options.cases or ()) - set(names):
        raise SystemExit(f"--cases has {', '.join(unknown)}; choose from {', '.join(names)}.")
    given = {key: vars(options)[key] for key in ("iterations", "repeats") if vars(options)[key]}
    return [replace(case, **given) for case in cases if case.name in (options.cases or names)]


def race_all(harness: Harness, cases: list[Case], *libraries: str) -> list[Result]:
    chosen = harness.among(*(libraries or VARIANTS))
    return [result for library in chosen for result in harness.race(library, cases)]


def prepare_tables(harness: Harness, cases: list[Case], options: Namespace) -> list[Case]:
    """Write each table standardised and return its case with the table's own shape."""
    shaped = []
    for case in cases:
        arrays = standardise(case, read_table(options.data, case.name))
        latents = len(np.unique(arrays["y"])) if case.likelihood == "softmax" else 1
        case = replace(case, rows=len(arrays["X"]), columns=arrays["X"].shape[1], latents=latents)
        harness.prepare([case], lambda c, a=arrays: with_initial_values(c, a, c.columns**0.5))
        shaped.append(case)
    return shaped


def iteration(harness: Harness, options: Namespace) -> list[str]:
    cases = choose(SHAPES, options)
    harness.prepare(cases)
    rate, timings, jitted, starts = product_rate(), race_all(harness, cases), [], []
    for library in harness.among("dualgp"):
        jitted = harness.launch(library, "default", [(case, "jit") for case in cases])
    cold = [case for case in cases if case.name in ("small", "large")]
    for case in cold:
        for library in harness.among("dualgp", "gpjax"):
            job = (replace(case, task="first_fit", iterations=2), VARIANTS[library][0])
            threads = fastest(timings, case.name, library)["threads"]
            starts += harness.launch(library, threads, [job])

    def details(case: Case) -> dict[str, str]:
        ours = fastest(timings, case.name, "dualgp")
        products_ms = 1e3 * 3 * case.latents * 2 * case.batch * case.inducing**2 / rate
        return {
            "case": case.name,
            "N, D, M, batch": f"{case.rows}, {case.columns}, {case.inducing}, {case.batch}",
            "dualgp ms under jit": cell(fastest(jitted, case.name, "dualgp"), "ms"),
            f"share of {rate / 1e9:.0f} GFLOP/s": (
                f"{products_ms / ours['ms']:.0%}" if "ms" in ours else "-"
            ),
            **memory_row(timings, case.name, harness.libraries, "peak_mb"),
        }

    def start(case: Case) -> dict[str, str]:
        ours, peer = (fastest(starts, case.name, library) for library in ("dualgp", "gpjax"))
        return {
            "case": case.name,
            "dualgp first fit s": cell(ours, "first_s"),
            "gpjax first fit s": cell(peer, "first_s"),
            "speed-up": ratio(peer, ours, "first_s"),
            "dualgp second fit s": cell(ours, "second_s", ".3f"),
            "gpjax second fit s": cell(peer, "second_s", ".3f"),
        }

    speeds = [speed_row(timings, case.name, harness.libraries) for case in cases]
    return [markdown(rows) for rows in (speeds, [*map(details, cases)], [*map(start, cold)])]


def elbo(harness: Harness, options: Namespace) -> list[str]:
    settings = {"inducing": 50, "batch": 256, "task": "final_elbo", "iterations": 1000}
    cases = [Case(n, likelihood=TABLES[n], **settings) for n in ("power", "kin8nm", "magic")]
    cases = prepare_tables(harness, choose(cases, options), options)
    for library in harness.among("dualgp", "gpjax"):
        jobs = [(case, variant) for case in cases for variant in VARIANTS[library]]
        harness.launch(library, "default" if library == "dualgp" else "one", jobs)

    def row(case: Case) -> dict[str, str]:
        ours = fastest(harness.results, case.name, "dualgp")
        peers = [r for r in harness.results if (r["case"], r["library"]) == (case.name, "gpjax")]
        finite = [peer for peer in peers if np.isfinite(peer.get("elbo", np.nan))]
        best = max(finite, key=lambda peer: peer["elbo"], default={})
        return {
            "table": case.name,
            "dualgp ELBO": cell(ours, "elbo", ".1f"),
            **{f"gpjax {peer['variant']}": cell(peer, "elbo", ".1f") for peer in peers},
            "dualgp less the best": difference(ours, best, "elbo", "+.1f"),
        }

    return [markdown([row(case) for case in cases])]


def fashion(harness: Harness, options: Namespace) -> list[str]:
    shape = Case("fashion", 60_000, 784, 100, 200, "softmax", latents=10, iterations=500)
    (case,) = choose([shape], options)
    harness.prepare([case], lambda c: with_initial_values(c, read_fashion(options.images), 10.0))
    libraries = harness.among("dualgp", "gpflow", "gpytorch")
    timings, rows = race_all(harness, [replace(case, iterations=5)], *libraries), []
    for library in libraries:
        best = fastest(timings, case.name, library)
        job = (replace(case, task="final_nlpd"), best["variant"])
        (result,) = harness.launch(library, best["threads"], [job])
        rows.append(
            {
                "library": library,
                f"test NLPD after {case.iterations} iterations": cell(result, "nlpd", ".4f"),
                "accuracy": cell(result, "accuracy", ".1%"),
            }
        )
    return [markdown([speed_row(timings, case.name, libraries)]), markdown(rows)]


def tables(harness: Harness, options: Namespace) -> list[str]:
    cases = [Case(name, likelihood=kind, iterations=2000) for name, kind in TABLES.items()]
    cases = prepare_tables(harness, choose(cases, options), options)
    probes = race_all(harness, [replace(case, iterations=2) for case in cases], "gpytorch")

    def raw(case: Case) -> Arrays:
        return read_table(options.data, case.name)

    harness.prepare(cases, raw)
    fits, rows = [], []
    for case in cases:
        for library in harness.among("dualgp", "gpytorch"):
            threads = fastest(probes, case.name, library).get("threads", "default")
            job = (replace(case, task="raw_table"), VARIANTS[library][0])
            fits += harness.launch(library, threads, [job])
        ours, peer = (fastest(fits, case.name, library) for library in ("dualgp", "gpytorch"))
        rows.append(
            {
                "table": case.name,
                "dualgp NLPD": cell(ours, "nlpd", ".3f"),
                "gpytorch NLPD": cell(peer, "nlpd", ".3f"),
                "difference": difference(ours, peer, "nlpd", "+.3f"),
                "dualgp s": cell(ours, "seconds", ".1f"),
                "gpytorch s": cell(peer, "seconds", ".1f"),
                "speed-up": ratio(peer, ours, "seconds"),
                "dualgp 95% covers": cell(ours, "coverage", ".1%"),
                "gpytorch 95% covers": cell(peer, "coverage", ".1%"),
            }
        )
    plot_curves(fits, options.output.with_suffix(".png"))
    return [markdown(rows)]


def predict(harness: Harness, options: Namespace) -> list[str]:
    shape = Case("one-row", inducing=256, likelihood="gaussian", task="cached_predict", test_rows=1)
    cases = choose([shape, replace(shape, name="bulk", test_rows=100_000)], options)
    harness.prepare(cases)
    return [speed_and_memory(race_all(harness, cases), cases, harness.libraries)]


def features(harness: Harness, options: Namespace) -> list[str]:
    cases = choose(FEATURES, options)
    harness.prepare([BASE, *cases])
    timings, corners = [], [case.name for case in CORNERS]
    for library in harness.libraries:
        if library == "dualgp":
            timings += harness.race(library, cases)
            continue
        # Compiling is most of the cost, so a peer keeps the form that won on the base case.
        # Only the corners, whose sizes differ, try the other thread setting too.
        best = fastest(harness.race(library, [BASE]), BASE.name, library)
        for threads in THREADS:
            chosen = [c for c in cases if threads == best["threads"] or c.name in corners]
            timings += harness.launch(library, threads, [(c, best["variant"]) for c in chosen])
    return [speed_and_memory(timings, cases, harness.libraries)]


def speed_and_memory(results: list[Result], cases: list[Case], libraries: list[str]) -> str:
    return markdown(
        [
            speed_row(results, case.name, libraries)
            | memory_row(results, case.name, libraries, "added_mb")
            for case in cases
        ]
    )


SUITES = {suite.__name__: suite for suite in (iteration, elbo, fashion, tables, predict, features)}

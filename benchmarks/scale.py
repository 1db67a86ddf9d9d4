"""dualgp on data from disk and from a stream. See README.md in this folder."""

import argparse
import json
import multiprocessing
import re
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import HERE, Result
from report import markdown, setting
from run import count

import dualgp as gp

COLUMNS, NOISE, TEST_ROWS = 8, 0.1, 10_000
DISK_BATCH, FLIGHTS_BATCH, PIECE_ROWS = 4096, 1024, 10_000

jax.config.update("jax_enable_x64", True)


def simulate(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, COLUMNS))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * np.tanh(X[:, 2]) + NOISE * rng.normal(size=rows)


def write_rows(folder: Path, rows: int) -> None:
    X = np.lib.format.open_memmap(folder / "X.npy", "w+", np.float64, (rows, COLUMNS))
    y = np.lib.format.open_memmap(folder / "y.npy", "w+", np.float64, (rows,))
    for start in range(0, rows, 100_000):
        part = slice(start, start + 100_000)
        X[part], y[part] = simulate(len(y[part]), seed=start + 1)
    X.flush()
    y.flush()


def untrained(X: np.ndarray, num_inducing: int) -> Any:
    kernel = gp.kernels.RBF(lengthscale=np.full(X.shape[1], X.shape[1] ** 0.5))
    model = gp.gps.Prior(kernel) * gp.likelihoods.Gaussian()
    Z = gp.inducing.kmeans(X, num_inducing)
    return gp.variational_families.DualVariationalGaussian(model, Z)


def nlpd(q: Any, X: np.ndarray, y: np.ndarray) -> float:
    return -float(np.mean(q.predict_y(X).log_prob(y)))


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(call()), time.perf_counter() - start


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def one_pass(folder: Path, rows: int, num_inducing: int) -> Result:
    """One pass over the first `rows` rows on disk. Run it in a new process."""
    working = [0.0]

    def watch() -> None:
        while True:
            working[0] = max(working[0], megabytes("RssAnon"))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    X, y = (np.load(folder / f"{name}.npy", mmap_mode="r")[:rows] for name in "Xy")
    q = untrained(X[:10_000], num_inducing)

    def fit(num_iters: int) -> Any:
        options = {"batch_size": DISK_BATCH, "num_iters": num_iters, "verbose": False}
        return gp.fit_natgrads(model=q, train_data=gp.Dataset(X, y), **options)[0]

    fit(1)
    fitted, seconds = timed(lambda: fit(-(-rows // DISK_BATCH)))
    return {
        "rows": rows,
        "seconds": seconds,
        "nlpd": nlpd(fitted, *simulate(TEST_ROWS, seed=0)),
        "working_mb": working[0],
        "resident_mb": megabytes("VmHWM"),
    }


def disk(options: argparse.Namespace) -> tuple[str, list[Result]]:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(dir=options.output.parent) as name,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        write_rows(Path(name), max(options.rows))
        results = [
            pool.submit(one_pass, Path(name), rows, options.inducing).result()
            for rows in options.rows
        ]
    table = [
        {
            "rows": f"{result['rows']:,}",
            "seconds a pass": f"{result['seconds']:.1f}",
            "µs a row": f"{1e6 * result['seconds'] / result['rows']:.1f}",
            "working MB": f"{result['working_mb']:.0f}",
            "with mapped pages MB": f"{result['resident_mb']:.0f}",
            "test NLPD": f"{result['nlpd']:.3f}",
        }
        for result in results
    ]
    return markdown(table), results


def flights(options: argparse.Namespace) -> tuple[str, list[Result]]:
    """The usual split, with the training rows left in date order."""
    table = np.loadtxt(options.data / "flights.csv.gz", delimiter=",", skiprows=1)
    order = np.random.default_rng(0).permutation(len(table))
    train, test = (table[np.sort(part)] for part in np.split(order, [int(0.9 * len(table))]))
    train, test = ((part - train.mean(0)) / train.std(0) for part in (train, test))
    X, y = train[:, :-1], train[:, -1]
    pieces = [(X[i : i + PIECE_ROWS], y[i : i + PIECE_ROWS]) for i in range(0, len(X), PIECE_ROWS)]
    start, data, results = untrained(X, options.inducing), gp.Dataset(X, y), []

    def measure(method: str, call: Callable[[], Any]) -> Any:
        q, seconds = timed(call)
        scores = {"nlpd": nlpd(q, test[:, :-1], test[:, -1])}
        scores["elbo"] = float(gp.objectives.elbo(q, data)) / data.n
        results.append({"method": method, "seconds": seconds, **scores})
        return q

    def fit(**source: Any) -> Any:
        return gp.fit_natgrads(model=start, batch_size=FLIGHTS_BATCH, verbose=False, **source)[0]

    def absorb(q: Any, parts: list) -> Any:
        q = gp.variational_families.DualVariationalGaussian(q.model, q.inducing_inputs)
        for part in parts:
            q = gp.update(q, gp.Dataset(*part))
        return q

    steps, stream = {"num_iters": options.iterations}, {"n_total": data.n}
    fitted = measure("fit_natgrads, in memory", lambda: fit(train_data=data, **steps))
    measure("fit_natgrads, stream", lambda: fit(train_data=pieces, **stream, **steps))
    measure("fit_natgrads, stream, one pass", lambda: fit(train_data=iter(pieces), **stream))
    measure("update, all rows at once", lambda: absorb(fitted, [(X, y)]))
    measure("update, stream", lambda: absorb(fitted, pieces))
    rows = [
        {
            "flights": result["method"],
            "seconds": f"{result['seconds']:.1f}",
            "test NLPD": f"{result['nlpd']:.4f}",
            "ELBO a row": f"{result['elbo']:.6f}",
        }
        for result in results
    ]
    return markdown(rows), results


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", type=count, nargs="+", default=[10**5, 10**6, 10**7], help="simulated sizes")
    add("--inducing", type=count, default=256, help="M (default: %(default)s)")
    add("--iterations", type=count, default=1000, help="of the fits to flights")
    add("--data", type=Path, help="folder with flights.csv.gz; without it, flights is left out")
    options = parser.parse_args()
    if options.data and not (options.data / "flights.csv.gz").is_file():
        parser.error(f"--data must be the folder of tables (see README.md), got {options.data}")
    options.output = HERE / "results" / f"scale-{time.strftime('%Y%m%d-%H%M%S')}.json"
    return options


def main() -> None:
    options = parse_options()
    options.output.parent.mkdir(exist_ok=True)
    parts = [disk(options), *([flights(options)] if options.data else [])]
    machine = setting([{"versions": {name: version(name) for name in ("dualgp", "jax")}}])
    report = "\n\n".join([*(table for table, _ in parts), machine])
    results = [result for _, part in parts for result in part]
    record = {"options": vars(options), "report": report, "results": results}
    options.output.write_text(json.dumps(record, indent=1, default=str))
    print(f"{report}\n\nWritten to {options.output}")


if __name__ == "__main__":
    main()

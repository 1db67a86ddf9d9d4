"""Runs jobs for one library, inside that library's environment: worker.py LIBRARY FOLDER.

Each module in libraries/ has `supports(case, variant)` and a `Model(case, arrays, variant)`
whose methods return only when their results have been computed.
"""

import ctypes
import gc
import importlib
import json
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from cases import Arrays, Case, class_nlpd, softmax_probabilities

Result = dict[str, Any]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def warm_ms(call: Callable[[], object], repeats: int) -> float:
    """Median time of a call after its first. Repeats fill 0.2 s at least, and stop after 3 s."""
    call()
    times: list[float] = []
    while sum(times) < (3.0 if len(times) < repeats else 0.2):
        times.append(seconds(call))
    return 1e3 * statistics.median(times)


def iteration(model: Any, case: Case, arrays: Arrays) -> Result:
    return {"ms": warm_ms(lambda: model.fit(case.iterations), case.repeats) / case.iterations}


def first_fit(model: Any, case: Case, arrays: Arrays) -> Result:
    return {key: seconds(lambda: model.fit(case.iterations)) for key in ("first_s", "second_s")}


def final_elbo(model: Any, case: Case, arrays: Arrays) -> Result:
    model.fit(case.iterations)
    return {"elbo": model.elbo()}


def final_nlpd(model: Any, case: Case, arrays: Arrays) -> Result:
    model.fit(case.iterations)
    probabilities = softmax_probabilities(*model.marginals(arrays["X_test"]))
    accuracy = np.mean(probabilities.argmax(axis=1) == arrays["y_test"][:, 0])
    return {"nlpd": class_nlpd(probabilities, arrays["y_test"]), "accuracy": accuracy}


def cached_predict(model: Any, case: Case, arrays: Arrays) -> Result:
    predict = model.predictor()
    return {"ms": warm_ms(lambda: predict(arrays["X_test"]), case.repeats)}


def eager_predict(model: Any, case: Case, arrays: Arrays) -> Result:
    return {"ms": warm_ms(lambda: model.marginals(arrays["X_test"]), case.repeats)}


def eager_elbo(model: Any, case: Case, arrays: Arrays) -> Result:
    return {"ms": warm_ms(model.elbo, case.repeats)}


def sample(model: Any, case: Case, arrays: Arrays) -> Result:
    return {"ms": warm_ms(lambda: model.sample(arrays["X_test"]), case.repeats)}


def raw_table(library: ModuleType, case: Case, arrays: Arrays) -> Result:
    """Time a library's whole recipe, with the clock stopped while the test rows are scored."""
    curve: list[Result] = []
    start = time.perf_counter()

    def checkpoint(score: Callable[[], Result]) -> None:
        nonlocal start
        elapsed = time.perf_counter() - start
        curve.append({"seconds": elapsed, **score()})
        start = time.perf_counter() - elapsed

    library.fit_table(case, arrays, checkpoint)
    return {**curve[-1], "curve": curve}


MODEL_TASKS = {
    task.__name__: task
    for task in (
        *(iteration, first_fit, final_elbo, final_nlpd),
        *(cached_predict, eager_predict, eager_elbo, sample),
    )
}


def reset_peak_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def memory_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def run(library: ModuleType, case: Case, arrays: Arrays, variant: str) -> Result:
    reset_peak_memory()
    resident = memory_mb("VmRSS")
    if case.task == "raw_table":
        result = raw_table(library, case, arrays)
    else:
        result = MODEL_TASKS[case.task](library.Model(case, arrays, variant), case, arrays)
    return {**result, "peak_mb": memory_mb("VmHWM"), "added_mb": memory_mb("VmHWM") - resident}


def main(name: str, folder: Path) -> None:
    start = time.perf_counter()
    library = importlib.import_module(f"libraries.with_{name}")
    imported = {"ms": 1e3 * (time.perf_counter() - start), "added_mb": memory_mb("VmRSS")}
    for job in json.loads((folder / "jobs.json").read_text()):
        case, variant = Case(**job["case"]), job["variant"]
        if not library.supports(case, variant):
            continue
        try:
            arrays = dict(np.load(folder / f"{case.name}.npz"))
            result = imported if case.task == "import" else run(library, case, arrays, variant)
        except Exception as error:  # One failure is a cell of the table, not the end of the run.
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
        result = {"case": case.name, "variant": variant, "versions": library.VERSIONS, **result}
        with (folder / "results.jsonl").open("a") as results:
            print(json.dumps(result), file=results)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

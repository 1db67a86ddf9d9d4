"""Markdown tables, the description of the machine, and the plot of NLPD against time."""

import os
import platform
import re
import timeit
from pathlib import Path

import numpy as np
from harness import Result, fastest


def markdown(rows: list[dict[str, str]]) -> str:
    if not rows:
        return ""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(result: Result, key: str, spec: str = ".2f") -> str:
    if "error" in result:
        return "failed"
    return format(result[key], spec) if key in result else "-"


def ratio(peer: Result, ours: Result, key: str) -> str:
    return f"{peer[key] / ours[key]:.2f}x" if key in peer and key in ours else "-"


def difference(ours: Result, peer: Result, key: str, spec: str) -> str:
    return format(ours[key] - peer[key], spec) if key in peer and key in ours else "-"


def speed_row(results: list[Result], case: str, libraries: list[str]) -> dict[str, str]:
    """Each library's best milliseconds, and the fastest peer's time over dualgp's."""
    best = {library: fastest(results, case, library) for library in libraries}
    ours = best.pop("dualgp", {})
    peer = min(best.values(), key=lambda result: result.get("ms", np.inf), default={})
    form = "{library} ({variant}, threads {threads})".format(**peer) if "ms" in peer else "-"
    spec = ".3f" if ours.get("ms", 1) < 0.2 else ".2f"
    return {
        "case": case,
        "dualgp ms": cell(ours, "ms", spec),
        **{f"{library} ms": cell(result, "ms", spec) for library, result in best.items()},
        "fastest peer": form,
        "speed-up": ratio(peer, ours, "ms"),
    }


def memory_row(results: list[Result], case: str, libraries: list[str], key: str) -> dict[str, str]:
    return {f"{name} MB": cell(fastest(results, case, name), key, ".0f") for name in libraries}


def product_rate(size: int = 2048) -> float:
    """Floating-point operations a second in NumPy's float64 matrix product, at its best."""
    matrix, other = np.random.default_rng(0).normal(size=(2, size, size))
    return 2 * size**3 / min(timeit.repeat(lambda: matrix @ other, number=1, repeat=5))


def setting(results: list[Result]) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = dict.fromkeys(
        " with ".join(f"{name} {number}" for name, number in result["versions"].items())
        for result in results
        if "versions" in result
    )
    return (
        f"{processor[1] if processor else platform.machine()}, "
        f"{len(os.sched_getaffinity(0))} cores, float64, Python {platform.python_version()}; "
        f"{'; '.join(versions)}."
    )


def plot_curves(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    results = [result for result in results if "curve" in result]
    tables = list(dict.fromkeys(result["case"] for result in results))
    if not tables:
        return
    columns = min(5, len(tables))
    rows = -(-len(tables) // columns)
    figure = Figure(figsize=(3.2 * columns, 2.8 * rows), layout="constrained")
    for index, table in enumerate(tables, start=1):
        axes = figure.add_subplot(rows, columns, index)
        axes.set(title=table, xlabel="seconds", ylabel="test NLPD")
        for result in (result for result in results if result["case"] == table):
            points = np.array([(point["seconds"], point["nlpd"]) for point in result["curve"]])
            colour = "C0" if result["library"] == "dualgp" else "C1"
            axes.plot(*points.T, ".-", color=colour, label=result["library"])
        axes.set_xlim(left=0)
    figure.axes[0].legend()
    figure.savefig(path, dpi=120)

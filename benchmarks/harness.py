"""Builds the peers' environments and runs each library in its own process, one at a time."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from cases import Arrays, Case, synthetic

Result = dict[str, Any]

HERE = Path(__file__).resolve().parent
VARIANTS = {
    "dualgp": ["plain"],
    "gpjax": ["dual", "moment", "whitened"],
    "gpflow": ["graph", "xla"],
    "gpytorch": ["ngd"],
}
ONE_THREAD = dict.fromkeys(
    ["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"], "1"
)
THREADS = {"one": ONE_THREAD, "default": {}}
# Inherited settings that would change a thread count, a compile time or an import time.
UNSET = {*ONE_THREAD, "XLA_FLAGS", "JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"}


def interpreter(library: str) -> Path:
    """dualgp runs in the caller's environment; a peer's is built when its pins change."""
    if library == "dualgp":
        return Path(sys.executable)
    folder, pins = HERE / ".envs" / library, HERE / "requirements" / f"{library}.txt"
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != pins.read_text():
        print(f"Installing {library} in {folder}", file=sys.stderr)
        subprocess.run(["python3.11", "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", pins], check=True)
        stamp.write_text(pins.read_text())
    return python


def fastest(results: Iterable[Result], case: str, library: str) -> Result:
    """A library's quickest result for a case; a failed one if none ran; empty if it has none."""
    own = [result for result in results if (result["case"], result["library"]) == (case, library)]
    return min(own, key=lambda result: result.get("ms", np.inf), default={})


class Harness:
    def __init__(self, folder: Path, libraries: list[str]) -> None:
        self.folder, self.libraries = folder, libraries
        self.results: list[Result] = []

    def among(self, *libraries: str) -> list[str]:
        return [library for library in libraries if library in self.libraries]

    def prepare(self, cases: list[Case], make: Callable[[Case], Arrays] = synthetic) -> None:
        """Write each case's arrays once, so that every library reads the same bytes."""
        for case in cases:
            np.savez(self.folder / f"{case.name}.npz", **make(case))

    def launch(self, library: str, threads: str, jobs: list[tuple[Case, str]]) -> list[Result]:
        """Run (case, variant) pairs in one new process."""
        if not jobs:
            return []
        names = ", ".join(dict.fromkeys(case.name for case, _ in jobs))
        print(f"{library}, threads {threads}: {names}", file=sys.stderr)
        requests = []
        for case, variant in jobs:
            stretch = case.stretch if (library, case.task) == ("dualgp", "iteration") else 1
            stretched = replace(case, iterations=case.iterations * stretch)
            requests.append({"case": asdict(stretched), "variant": variant})
        (self.folder / "jobs.json").write_text(json.dumps(requests))
        output = self.folder / "results.jsonl"
        output.write_text("")
        inherited = {name: value for name, value in os.environ.items() if name not in UNSET}
        process = subprocess.run(
            [interpreter(library), HERE / "worker.py", library, self.folder],
            env=inherited | THREADS[threads],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        results = [json.loads(line) for line in output.read_text().splitlines()]
        if process.returncode:
            done = {(result["case"], result["variant"]) for result in results}
            results += [
                {"case": case.name, "variant": variant, "error": f"exit {process.returncode}"}
                for case, variant in jobs
                if (case.name, variant) not in done
            ]
        if any("error" in result for result in results):
            print(process.stdout[-4000:], file=sys.stderr)
        results = [{"library": library, "threads": threads, **result} for result in results]
        self.results += results
        return results

    def race(self, library: str, cases: list[Case]) -> list[Result]:
        """Time a peer's variants on one thread, then each case's winner on the default threads."""
        if library == "dualgp":
            return self.launch(library, "default", [(case, "plain") for case in cases])
        heats = self.launch(library, "one", [(c, v) for c in cases for v in VARIANTS[library]])
        winners = [(case, fastest(heats, case.name, library)) for case in cases]
        finals = [(case, winner["variant"]) for case, winner in winners if winner]
        return heats + self.launch(library, "default", finals)

"""Time dualgp beside GPJax, GPflow and GPyTorch. See README.md in this folder."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from harness import HERE, VARIANTS, Harness
from report import setting
from suites import SUITES


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("benchmark", choices=SUITES)
    add("--cases", nargs="+", metavar="NAME", help="run only these rows of the table")
    add("--libraries", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    add("--iterations", type=count, help="iterations per fit, in place of each case's own")
    add("--repeats", type=count, help="timed repeats, of which the median is reported")
    add("--data", type=Path, help="folder of gzip CSV tables, for elbo and tables")
    add(
        "--images",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="folder of the four Fashion-MNIST files (default: %(default)s)",
    )
    options = parser.parse_args()
    if options.benchmark in ("elbo", "tables") and not (options.data and options.data.is_dir()):
        parser.error(f"--data must be the folder of tables (see README.md), got {options.data}")
    if options.benchmark == "fashion" and not options.images.is_dir():
        parser.error(f"no folder {options.images}: install dataset-fashion-mnist or pass --images")
    options.output = HERE / "results" / f"{options.benchmark}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    return options


def main() -> None:
    options = parse_options()
    options.output.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        harness = Harness(Path(folder), options.libraries)
        tables = SUITES[options.benchmark](harness, options)
    report = "\n\n".join(filter(None, [*tables, setting(harness.results)]))
    record = {"options": vars(options), "report": report, "results": harness.results}
    options.output.write_text(json.dumps(record, indent=1, default=str))
    print(f"{report}\n\nWritten to {options.output}")
    if failures := [result for result in harness.results if "error" in result]:
        line = "{library} ({variant}) failed on {case}: {error:.200}"
        raise SystemExit("\n".join(line.format(**failure) for failure in failures))


if __name__ == "__main__":
    main()

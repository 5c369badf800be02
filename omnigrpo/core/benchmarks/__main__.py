"""Runs `omnigrpo bench` on a machine that has the library but not Prefect, Ray or MLflow."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from omnigrpo.core.benchmarks.registry import BENCHMARKS, run_benchmark
from omnigrpo.core.errors import UserError


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m omnigrpo.core.benchmarks",
        epilog="\n".join(f"{name:10}{purpose}" for name, purpose in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name")
    parser.add_argument("--set", action="append", default=[], metavar="OPTION=VALUE")
    parser.add_argument("--json", action="store_true", help="print the result on one line")
    arguments = parser.parse_args()
    options = {key: value for key, _, value in (option.partition("=") for option in arguments.set)}
    try:
        with redirect_stdout(sys.stderr):
            result = run_benchmark(arguments.name, options)
    except UserError as error:
        parser.exit(2, f"{error}\n")
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()

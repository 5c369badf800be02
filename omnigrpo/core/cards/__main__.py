"""Runs a library-only setup of a verification card, and writes a record for `omnigrpo cards fill`."""

import argparse
import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.judging import Judgement, judge
from omnigrpo.core.verification.setup import Verification


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m omnigrpo.core.cards", description=__doc__)
    parser.add_argument("card")
    parser.add_argument("setup")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="where the record goes")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key")
    arguments = parser.parse_args()
    try:
        verification = Verification.of(Checkout(), arguments.card, arguments.setup, arguments.set)
        with redirect_stdout(sys.stderr):
            judgement = run(verification, arguments.out)
    except UserError as error:
        parser.exit(2, f"{error}\n")
    print(*judgement.lines(), f"To keep it, run in a clone: omnigrpo cards fill {arguments.out}", sep="\n")
    sys.exit(bool(judgement.refused))


def run(verification: Verification, out: Path) -> Judgement:
    verification.require_library_only()
    if out.is_dir() or not out.parent.is_dir():
        raise UserError(f"The record cannot be written to {out}. Name a file in a folder that exists.")
    try:
        verification.require_the_setups_recipe()
    except UserError as error:
        print(f"This is only a rehearsal, and its record will be refused. {error}")
    if not verification.recipe.cluster.gpus_per_node:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from omnigrpo.core.verification.runner import LibraryVerifier  # loads torch

    with tempfile.TemporaryDirectory(prefix="omnigrpo-verify-") as scratch:
        record = LibraryVerifier(verification, Path(scratch), out).run()
    return judge(record, verification)


if __name__ == "__main__":
    main()

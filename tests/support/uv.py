"""The uv that `make` uses: the machine's own, or the one it installed."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def uv(*arguments):
    program = shutil.which("uv") or ROOT / ".tools/uv/bin/uv"
    subprocess.run([program, "--no-config", "--quiet", *arguments], check=True, cwd=ROOT)

"""`scripts/check-system`, on a PATH whose programs describe another machine."""

import shutil
import subprocess

import pytest

from tests.support.uv import ROOT


@pytest.mark.parametrize(
    ("machine", "driver", "backend", "refusal"),
    [
        ("aarch64", "580.65", "cuda", ""),
        ("aarch64", "570.10", "cuda", "driver 580"),
        ("aarch64", None, "cpu", "add BACKEND=cuda"),
        ("aarch64", None, "cuda", ""),
        ("x86_64", None, "cuda", "add BACKEND=cpu"),
    ],
)
def test_a_host_is_refused_only_if_it_can_neither_run_nor_submit_jobs(
    machine, driver, backend, refusal, tmp_path
):
    for name in ("cut", "sort", "head"):
        (tmp_path / name).symlink_to(shutil.which(name))
    programs = {"uname": f'[ "$1" = -s ] && echo Linux || echo {machine}', "getconf": "echo glibc 2.39"}
    for name, text in (programs | ({"nvidia-smi": f"echo {driver}"} if driver else {})).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    command = [ROOT / "scripts/check-system", backend]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=False)
    assert done.returncode == (2 if refusal else 0) and refusal in done.stderr

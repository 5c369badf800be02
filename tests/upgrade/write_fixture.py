"""Writes `7e4cdab.tar.xz`: a project and a home, by the code of that released commit.

Run `python tests/upgrade/write_fixture.py` in a clone that has the commit. It takes a few minutes.
This file imports nothing of today's omnigrpo.
"""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil

COMMIT = "7e4cdab"
ARCHIVE = Path(__file__).with_name(f"{COMMIT}.tar.xz")
# That release has a reward's absolute path in its keys, so the tests put the project here too.
PLACE = Path("/tmp/omnigrpo-released")
HOME, PROJECT = PLACE / "home", PLACE / "project"
LEFT_OUT = {"ui", "running", "locks", "logs", "__pycache__"}  # nothing reads an earlier run's

FILES = {
    "nightly.yaml": """\
name: released
model: {source: model, context: 128}
data: {source: "synthetic:counting", synthetic: {images: 40, size: 32}, held_out_share: 0.4}
rewards:
  answer_format: bare
  weights: {"mine.py:letters": 0.5, "omnigrpo.core.rewards.examples:letter_share": 0.5}
  accuracy: "mine.py:letters"
generation: {engine: megatron, max_new_tokens: 3, cpu_cache_gib: 0.1}
train: {steps: 12, prompts_per_step: 4, group_size: 8, precision: fp32, optimizer: {lr: 0.01}}
""",
    "mine.py": """\
from omnigrpo.core.rewards.extract import final_answer


def letters(response, example):
    assert example.id and example.question and example.answer and example.question_type and example.images
    answer = final_answer(response) or ""
    return sum(character.isascii() and character.isalnum() for character in answer) / 3
""",
    "schedules.yaml": """\
version: 1
nightly:
  - {recipe: nightly.yaml, timezone: UTC, train: "0 0 29 2 *", evaluate: "0 6 29 2 *", gpu_hours: 1}
""",
}
WRITE_MODEL = """
from pathlib import Path
from omnigrpo.core.models.random_configs import random_config
from omnigrpo.core.models.random_models import write_random_model

config = random_config("tiny-smolvlm")
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
config["text_config"] |= sizes | {"num_key_value_heads": 1, "head_dim": 16}
config["vision_config"] |= sizes | {"image_size": 16, "patch_size": 4}
write_random_model(config, Path("model"))
"""
COMMAND = "import sys; from omnigrpo.flows.cli import main; sys.exit(main())"
NIGHT = """
import sys
from omnigrpo.infra.services.servers import servers

with servers("prefect", "mlflow"):
    from omnigrpo.flows import nightly

    state = getattr(nightly, sys.argv[1])(sys.argv[2], "UTC", 1, return_state=True)
    print(state.name, state.message)
    sys.exit(state.name != sys.argv[3])
"""


class Release:
    """Runs Python programs on the released code, in the project's folder."""

    def __init__(self, code: Path):
        root = Path(__file__).parents[2]
        tree = subprocess.run(["git", "archive", COMMIT], cwd=root, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x"], input=tree, cwd=code, check=True)
        theirs = ("PREFECT_", "MLFLOW_", "RAY_")
        self._variables = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
        self._variables |= {"PYTHONPATH": str(code), "OMNIGRPO_HOME": str(HOME)}
        self.run(f"import omnigrpo; assert omnigrpo.__file__.startswith({str(code)!r})")

    def start(self, program: str, *arguments: object) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-c", program, *map(str, arguments)]
        return subprocess.Popen(command, cwd=PROJECT, env=self._variables)

    def run(self, program: str, *arguments: object) -> None:
        if self.start(program, *arguments).wait():
            sys.exit(f"This failed: {program} {arguments}")


def pause_a_night_while_mlflow_is_away(release: Release) -> None:
    night = release.start(NIGHT, "train", PROJECT / "nightly.yaml", "Unfinished")
    while not (specs := list(HOME.glob("results/train/.*.partial/spec.json"))):
        if night.poll() is not None:
            sys.exit("The second night did not start training.")
        time.sleep(0.1)
    mlflow = [it for it in psutil.process_iter(["cwd"]) if it.info["cwd"] == str(HOME / "servers/mlflow")]
    try:
        for process in mlflow:
            process.suspend()
        specs[0].with_name("pause").write_text("the fixture wants a paused training")
        if night.wait():
            sys.exit("The second night did not pause.")
    finally:
        for process in mlflow:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if Path(member.name).name in LEFT_OUT:
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def pack() -> None:
    # Prefect's logs are left out like the others: they name the folders of the machine that ran this.
    with contextlib.closing(sqlite3.connect(HOME / "servers/prefect/prefect.db")) as database:
        database.executescript("DELETE FROM log; VACUUM")
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for folder in (HOME, PROJECT):
            archive.add(folder, folder.name, filter=without_owner)


def main() -> None:
    shutil.rmtree(PLACE, ignore_errors=True)
    PROJECT.mkdir(parents=True)
    for name, text in FILES.items():
        (PROJECT / name).write_text(text)
    with tempfile.TemporaryDirectory() as code:
        release = Release(Path(code))
        release.run(WRITE_MODEL)
        release.run(COMMAND, "up", "schedules.yaml")
        try:
            release.run(NIGHT, "train", PROJECT / "nightly.yaml", "Completed")
            release.run(NIGHT, "evaluate", PROJECT / "nightly.yaml", "Completed")
            pause_a_night_while_mlflow_is_away(release)
        finally:
            release.run(COMMAND, "down")
    pack()
    shutil.rmtree(PLACE)


if __name__ == "__main__":
    main()

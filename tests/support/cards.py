"""Git repositories with cards in them, and made-up records, for tests that need no real run."""

import datetime
import os
import shutil
import subprocess

import yaml

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.verification.card import WORKFLOWS
from omnigrpo.core.verification.checkout import CARDS, RECIPES, Checkout
from omnigrpo.core.verification.pages import write_pages
from omnigrpo.core.verification.record import Verifier
from omnigrpo.core.verification.setup import Verification

ROOT = Checkout().root
RECIPE = """\
model: {source: "random:tiny-omni"}
train:
  steps: 12
  optimizer: {lr: 1.0e-3}
  row_tokens: 4096
cluster: {gpus_per_node: 2}
"""
CARD = {
    "format_version": 1,
    "title": "Tiny",
    "model": "random:tiny-omni",
    "summary": "For tests.",
    "setups": {
        "gpu": {
            "title": "Two GPUs",
            "hardware": "Hopper",
            "recipe": "tiny",
            "overrides": ["train.share_prompts=true"],
            "library_only": True,
            "items": {workflow: {"status": "unverified"} for workflow in WORKFLOWS},
        }
    },
}


def git(folder, *arguments):
    alone = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *map(str, arguments)]
    return subprocess.check_output(command, cwd=folder, env=os.environ | alone, text=True).strip()


def commit_all(root):
    if not (root / ".git").exists():
        git(root, "init", "--quiet")
    git(root, "add", "--all")
    git(root, "commit", "--quiet", "--allow-empty", "--message=Change")
    return git(root, "rev-parse", "HEAD")


def small_repository(root):
    """Two commits, of which only the second has the recipe."""
    for folder in (CARDS, RECIPES, "docs"):
        (root / folder).mkdir(parents=True)
    (root / "omnigrpo/core/code.py").write_text("answer = 1\n")
    (root / "flows").mkdir()
    (root / "flows/flow.py").write_text("answer = 1\n")
    (root / "omnigrpo/flows").symlink_to("../flows")
    commit_all(root)
    (root / RECIPES / "tiny.yaml").write_text(RECIPE)
    (root / CARDS / "tiny.yaml").write_text(yaml.safe_dump(CARD, sort_keys=False))
    write_pages(Checkout(root))
    commit_all(root)
    return Checkout(root)


def copy_of_the_project(root):
    """As an export: a tree with no git."""
    for folder in ("omnigrpo", "flows", "tasks", "pipelines", "infra", "docs"):
        shutil.copytree(ROOT / folder, root / folder, symlinks=True, copy_function=shutil.copy2)
    shutil.copy(ROOT / ".gitignore", root)
    return root


def edit_card(checkout, change, name="tiny"):
    card = yaml.safe_load((file := checkout.card_file(name)).read_text())
    change(card)
    file.write_text(yaml.safe_dump(card, sort_keys=False))


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def step_metrics(step):
    """The first two steps are slow, as they are where kernels compile."""
    return {
        **{"loss": step / 100, "reward": step / 20, "entropy": 2.0, "grad_norm": 1.5, "tmpe": 1.01},
        **{"needed_tokens": 1000.0 * step, "needed_tflop": 40.0, "peak_memory_gib": 30.0 - step},
        **{"seconds/step": 50.0 if step <= 2 else 5.0, "seconds/train": 20.0 if step <= 2 else 2.0},
        **{"prompt_length": 100.0, "completion_length": 500.0, "longest_completion": 9000.0},
        **{"teaching_groups_share": 1.0, "skipped_updates": 0, "grader_failures": 0},
        "mismatched_completions": 0,
    }


def made_up_record(checkout, *overrides):
    return made_up_run(checkout, None, *overrides).record


def made_up_run(checkout, file, *overrides):
    verification = Verification.of(checkout, "tiny", "gpu", overrides)
    record = (verifier := Verifier(verification, resolve_model(verification.recipe.model), file)).record
    record.device, record.software, record.resumed_from = "NVIDIA H100 80GB HBM3", "torch 2.11", 10
    for curves in (record.curves, record.resumed_curves):
        for step in range(1, verification.recipe.train.steps + 1):
            for name, value in step_metrics(step).items():
                curves.setdefault(name, []).append((step, value))
    record.figures = {
        "convert": {"tensors": 7},
        "round_trip": {"equal_tensors": 7},
        "forward_parity": {"logprob_gap": 1e-5},
        "evaluate": {"accuracy": 0.5, "rows": 6},
        "serve": {"tokens": 8, "tmpe": 1.0},
    }
    return verifier


def days_ago(days):
    return datetime.datetime.now(datetime.UTC).date() - datetime.timedelta(days)

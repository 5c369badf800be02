"""Which commit a record of the verify flow gets, and what its drift is measured from."""

import os
import shutil

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.filling import fill_card
from omnigrpo.core.verification.judging import last_metrics
from omnigrpo.core.verification.record import read_record
from omnigrpo.core.verification.setup import Verification
from omnigrpo.infra.storage.retention import clean
from omnigrpo.tasks.verification import empty_home, new_record_file
from tests.support.cards import commit_all, edit_card, git, made_up_record, made_up_run, small_repository


@pytest.fixture
def clone(tmp_path):
    checkout = small_repository(tmp_path / "clone")
    edit_card(checkout, lambda card: card["setups"]["gpu"].update(library_only=False))
    commit_all(checkout.root)
    return checkout


@pytest.fixture
def file(tmp_path):
    return tmp_path / "record.json"


def installed(clone, folder):
    """The package as a wheel has it: with copies for links, and no git."""
    shutil.copytree(clone.root / "omnigrpo", folder / "omnigrpo")
    return Checkout(folder)


def filled(clone, run, file):
    run.save()
    fill_card(clone, read_record(file))
    return clone.setup("tiny", "gpu").verified["train"]


def test_a_record_from_a_clean_clone_gets_the_commit_that_was_checked_out(clone, file):
    head, run = git(clone.root, "rev-parse", "HEAD"), made_up_run(clone, file)
    commit_all(clone.root)
    assert filled(clone, run, file).commit == head


def test_filled_cards_and_their_pages_do_not_make_a_tree_dirty(clone, file):
    fill_card(clone, made_up_record(clone))
    assert git(clone.root, "status", "--short")
    assert filled(clone, made_up_run(clone, file), file).commit == git(clone.root, "rev-parse", "HEAD")


@pytest.mark.parametrize("name", ["uv.lock", "omnigrpo/core/code.py"])
def test_a_dirty_tree_gives_a_record_that_fills_nothing(clone, file, name):
    (clone.root / name).write_text("answer = 2\n")
    run = made_up_run(clone, file)
    git(clone.root, "stash", "--include-untracked") if name == "uv.lock" else commit_all(clone.root)
    with pytest.raises(UserError, match=f"dirty tree, with changes to {name}"):
        filled(clone, run, file)
    assert not clone.setup("tiny", "gpu").verified


def test_a_commit_made_during_the_run_makes_its_record_dirty(clone, file):
    run = made_up_run(clone, file)
    (clone.root / "uv.lock").touch()
    commit_all(clone.root)
    with pytest.raises(UserError, match="dirty"):
        filled(clone, run, file)


def test_code_that_changes_during_the_run_ends_it(clone, file, tmp_path):
    run = made_up_run(package := installed(clone, tmp_path / "site"), file)
    with pytest.raises(UserError, match="changed during the run"):
        run.attempt((package.root / "omnigrpo/flows/new.py").touch, "train")
    assert not file.exists()


def test_a_record_from_an_installed_package_gets_the_commit_that_has_all_of_its_code(clone, file, tmp_path):
    (flow := clone.root / "flows/flow.py").write_text("answer = 2\n")
    run = made_up_run(installed(clone, tmp_path / "site"), file)
    assert run.record.commit is None
    with pytest.raises(UserError, match="No commit of this branch has the code"):
        filled(clone, run, file)
    ran = commit_all(clone.root)
    flow.write_text("answer = 3\n")
    commit_all(clone.root)
    assert filled(clone, run, file).commit == ran


def test_a_library_only_record_cannot_fill_a_setup_of_the_flow(clone):
    with pytest.raises(UserError, match="needs the flow"):
        fill_card(clone, made_up_record(clone).model_copy(update={"package_hash": None}))


def test_an_item_has_the_gpus_of_the_run_though_a_sites_override_is_left_out(clone, file):
    item = filled(clone, made_up_run(clone, file, "cluster={gpus_per_node: 4}"), file)
    assert (item.gpus, item.metrics["tokens_per_s_per_gpu"]) == (4, 375)


def test_drift_is_measured_from_the_newest_record_that_verifies_a_workflow_or_else_the_card(clone, tmp_path):
    fill_card(clone, made_up_record(clone))
    for name, tensors in (("1", 8), ("2", 9)):
        run = made_up_run(clone, tmp_path / f"{name}.json")
        run.record.figures = {"convert": {"tensors": tensors}}
        run.save()
    (tmp_path / "3.json").write_text("{")
    last = last_metrics(Verification.of(clone, "tiny", "gpu"), tmp_path)
    assert (last["convert"], last["round_trip"]) == ({"tensors": 9}, {"equal_tensors": 7})


def test_neither_retention_nor_the_next_verification_deletes_a_record(clone, tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(home := tmp_path / "home"))
    made_up_run(clone, file := new_record_file("tiny-gpu")).save()
    for path in home.rglob("*"):
        os.utime(path, (0, 0))
    with empty_home("tiny-gpu"):
        pass
    clean(Recipe())
    assert file.is_relative_to(home) and read_record(file).card == "tiny"

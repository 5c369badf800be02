import json

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.files import inside
from omnigrpo.core.results.manifest import describe, result_key
from omnigrpo.core.results.slot import DamagedResultError, Slot

INPUTS = {"model": "a", "settings": {"freeze": ("tower",), "lr": 1e-5}}


@pytest.fixture
def slot(tmp_path):
    return Slot(tmp_path / "result", result_key("stage", INPUTS))


def commit(slot, text="weights"):
    built = slot.staging / "out"
    (built / "shards").mkdir(parents=True)
    (built / "shards/0").write_text(text)
    return slot.commit(built, describe(built, "stage", INPUTS, {"tensors": 1}))


def test_a_committed_result_is_found_again(slot):
    assert slot.find() is None
    assert not commit(slot).reused
    found = slot.find()
    assert (found.reused, found.summary, list(found.manifest.files)) == (True, {"tensors": 1}, ["shards/0"])


def test_of_two_builders_the_first_stands(slot):
    first, second = commit(slot, "first"), commit(slot, "second")
    assert second.manifest.content == first.manifest.content
    assert (slot.folder / "shards/0").read_text() == "first"


def edit_manifest(folder, **changes):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "shards/0").write_text("weighTs"),
        lambda folder: (folder / "shards/0").unlink(),
        lambda folder: (folder / "manifest.json").unlink(),
        lambda folder: (folder / "manifest.json").write_text('{"format_ver'),
        lambda folder: edit_manifest(folder, summary={"tensors": 2}),
    ],
)
def test_damage_is_detected(slot, damage):
    damage(commit(slot).folder)
    with pytest.raises(DamagedResultError):
        slot.find()


def test_a_newer_format_is_refused_and_not_taken_for_damage(slot):
    edit_manifest(commit(slot).folder, format_version=2)
    with pytest.raises(UserError, match="Upgrade omnigrpo") as error:
        slot.find()
    assert not isinstance(error.value, DamagedResultError)


def test_files_that_appear_during_a_build_are_not_overwritten(slot):
    slot.folder.mkdir()
    (slot.folder / "thesis.txt").write_text("mine")
    with pytest.raises(UserError, match="never overwritten"):
        commit(slot)
    assert [file.name for file in slot.folder.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize("name", ["../up", "/etc/file", "a/../../up", ""])
def test_names_cannot_leave_their_folder(tmp_path, name):
    with pytest.raises(UserError, match="leads out"):
        inside(tmp_path, name)

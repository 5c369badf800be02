"""Flips a bit in, or truncates, every kind of stored file. The damage is noticed, or it changes nothing.

Each case writes files with the product's code, and says how the product reads them and what it may
answer instead. `DAMAGE_SEED` and `DAMAGE_TRIALS` draw other and more damage.
"""

import os
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from omnigrpo.core.checkpoints.checkpoint import OPTIMIZER_FOLDER, Checkpoint, finish_checkpoint
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader, write_index, write_regions
from omnigrpo.core.data.lengths import PromptBatch, measure_prompts
from omnigrpo.core.data.prepare import make_length_filter
from omnigrpo.core.data.shards import ImageBatch, store_images
from omnigrpo.core.errors import UserError
from omnigrpo.core.hub.tensors import Box, Region
from omnigrpo.core.promotion.lineage import Lineage, TrainingRun
from omnigrpo.core.publishing.bundle import bundle
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.results.manifest import describe
from omnigrpo.core.results.slot import Slot
from omnigrpo.core.rollouts.buffer import BufferState
from omnigrpo.core.tracking import SampleRollout
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.infra.jobs.folder import JobFolder, Outcome
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import Spec
from omnigrpo.infra.mlflow.durable_queue import MlflowRecord, Spool
from omnigrpo.infra.mlflow.model_uris import fetch, location
from omnigrpo.infra.mlflow.resuming import Training
from omnigrpo.infra.services.service import KnownProcess
from omnigrpo.infra.storage import nights
from omnigrpo.infra.storage.retention import clean, training_to
from omnigrpo.tasks.nightly.budget import GpuUsage, JobTimings, OpenJob
from omnigrpo.tasks.stages.inputs import resolve_checkpoint, resolve_source
from omnigrpo.tasks.stages.keys import EarlierTraining, claimed_by
from tests.support.data import encoded, picture, write
from tests.support.models import hub_folder

SEED, TRIALS = os.environ.get("DAMAGE_SEED", "0"), int(os.environ.get("DAMAGE_TRIALS", 20))
MODEL, KEY = "random:tiny-nemotron-h", "0" * 20
REGION = Region("weight", (4, 4), Box((0, 0), (4, 4)))
REFUSED = object()
CASES = []


@dataclass
class Stored:
    read: Callable[[], object]
    # Whether an answer other than the original is right, given the original. By default none is.
    allows: Callable[[object, object], bool] = lambda answer, original: False


def case(function):
    CASES.append(function)
    return function


def one_of(*answers):
    return lambda answer, original: answer in answers


def a_part(answer, original):
    return answer is not REFUSED and all(item in original for item in answer)


def write_tensor(folder, value):
    write_index([write_regions([(REGION, torch.full((4, 4), float(value)))], folder)], folder)


def write_checkpoint(folder, value):
    write_tensor(folder, value)
    finish_checkpoint(folder, hub_folder(MODEL), {})


def read_checkpoint(folder):
    metadata = {file.name: file.read_bytes() for file in Checkpoint(folder).metadata_folder.iterdir()}
    return TorchDistReader(folder).read(REGION).tolist(), metadata


def write_saves(folder, steps):
    saves, progress = Saves(folder, load_recipe(None).train), TrainingState()
    for step in range(1, steps + 1):
        write_checkpoint(saves.begin(step), step)
        write_tensor(saves.begin(step) / OPTIMIZER_FOLDER, -step)
        saves.commit(progress := progress.after(BufferState(8 * step), {"reward": step / 4}))
    return saves


def commit(built, folder):
    manifest = describe(built, "train", {"seed": 1}, {"accuracy": 0.25})
    (slot := Slot(folder, manifest.key)).commit(built, manifest)
    return slot


@case
def a_result(home):
    write(home / "built/rows.parquet", "any bytes")
    slot = commit(home / "built", home / "result")
    return Stored(lambda: (slot.find().summary, (slot.folder / "rows.parquet").read_bytes()), one_of(REFUSED))


@case
def a_save_that_is_resumed(home):
    def read():
        if not (progress := saves.newest()).step:
            return None
        folder = saves.path(progress.step)
        return (
            progress,
            read_checkpoint(folder),
            TorchDistReader(folder / OPTIMIZER_FOLDER).read(REGION).tolist(),
        )

    saves = write_saves(home, 1)
    return Stored(read, one_of(None))


@case
def a_save_that_is_exported(home):
    folder = write_saves(home, 1).path(1)
    return Stored(lambda: read_checkpoint(resolve_checkpoint(str(folder)).weights_folder()), one_of(REFUSED))


@case
def a_checkpoint_that_is_named_as_the_model(home):
    write_checkpoint(home / "built", 1)
    settings = ModelSettings(source=str(commit(home / "built", home / "result").folder))
    return Stored(lambda: read_checkpoint(resolve_source(settings).weights_folder()), one_of(REFUSED))


@case
def a_published_model_and_its_fetched_copy(home):
    def read():
        folder = fetch(uri).folder
        return (folder / "model.safetensors").read_bytes(), Lineage.load(folder / "lineage")

    write((built := home.parent / "built") / "model/model.safetensors", "weights")
    Lineage("base", seen=frozenset("ab")).save(built / "lineage")
    location(uri := str(home / "models/mine")).put(
        *bundle(built / "model", "card", {}, built, built / "lineage")
    )
    return Stored(read, one_of(REFUSED))


@case
def a_lineage(home):
    run = TrainingRun(started_from="base", data="data", seed=0, first_row=0, next_row=8, results={})
    Lineage("base", (run,), frozenset(f"{number:032x}" for number in range(4))).save(home)
    return Stored(lambda: Lineage.load(home), one_of(REFUSED))


@case
def the_records_of_the_nights(home):
    file = nights.nights_folder("mine") / "ledger.json"
    job = OpenJob(night="2026-01-01", account="train", devices=8, seen_at=1.5)
    GpuUsage(
        nights={job.night: {"train": 7.5}}, open_jobs={home: job}, paces={"train": JobTimings(step=2)}
    ).write(file)
    nights.use_rows("mine", 1024)
    EarlierTraining(home / "training" / KEY, {"seed": 1}, "today").claim()
    return Stored(
        lambda: (GpuUsage.read(file), nights.next_row("mine"), claimed_by("today")), one_of(REFUSED)
    )


@case
def a_journal(home):
    def read():
        entries = journal.read_entries()[0]
        names = [
            name for entry in entries for sample in entry.get("samples", []) for name in sample["images"]
        ]
        found = [*entries, *map(journal.read_image, names), journal.read_progress().done]
        return list(filter(None, found))

    (journal := Journal(home)).begin_attempt()
    for step in (1, 2):
        journal.log_metrics(step, {"reward": step / 4})
    journal.log_samples(2, [SampleRollout("7", "How many?", "2", [Image.new("RGB", (8, 8))], ["2"], [0.5])])
    journal.progress(2, 6, "training")
    return Stored(read, a_part)


@case
def the_outcome_of_a_job(home):
    (job := JobFolder(home)).write_outcome(Outcome(summary={"accuracy": 0.25}))
    job.write_provenance({"image": "ours"})
    return Stored(lambda: list(filter(None, [job.read_outcome().summary, job.read_provenance()])), a_part)


@case
def the_finished_batches_of_a_preparation(home):
    def read():
        name, checked = store_images(ImageBatch([0], [encoded(picture(1), "png")], recipe.data.limits, home))
        lengths = measure_prompts(PromptBatch([0], [("How many?", [])], length_filter, home))
        return checked, (home / name).read_bytes(), lengths

    recipe = load_recipe(None, [f"model.source={MODEL}"])
    length_filter = make_length_filter(recipe)
    return Stored(read)


@case
def the_records_for_mlflow(home):
    def read():
        spool = Spool("run")
        assert spool.claim()
        found = [record for _, record in spool.waiting()] + [it for it in facts if spool.knows(it)]
        spool.release()
        return list(filter(None, [*found, spool.status]))

    facts, spool = [f"step {step}" for step in range(10)], Spool("run")
    spool.claim()
    for step in (1, 2, 3):
        record = MlflowRecord(
            kind="metrics", values={"points": [["reward", 0.25, step]]}, facts=[facts[step]]
        )
        file = spool.add(record)
        if step < 3:
            spool.mark_delivered(file, record)
    spool.note_status("FAILED")
    spool.release()
    return Stored(read, a_part)


@case
def the_note_of_a_trainings_run(home):
    def read():
        if claimed := training.claim_run(has_every_run, "mine"):
            claimed[1].release()
        return claimed and (claimed[0], claimed[1].run_id)

    run = SimpleNamespace(info=SimpleNamespace(lifecycle_stage="active"), data=SimpleNamespace(tags={}))
    has_every_run = SimpleNamespace(get_run=lambda _: run)
    (training := Training(home / "training", 6)).note_run("mine", "7", "run")
    return Stored(read, one_of(None))


@case
def what_retention_reads_of_a_paused_training(home):
    recipe, history = load_recipe(None, ["retention.days=0"]), home / "training" / KEY
    job = JobFolder(Slot(home / "results/train" / KEY, KEY).staging)
    job.write_spec(Spec(recipe=recipe, out=job.out, work=job.work))
    with pytest.raises(KeyboardInterrupt), training_to(6, history, [home / "results/convert" / KEY]):
        raise KeyboardInterrupt
    shutil.copy(history / "6.started", history / "6.paused")
    return Stored(lambda: history in clean(recipe, dry_run=True).kept)


@case
def the_note_of_a_server(home):
    (known := KnownProcess(home / "keeper.json")).note(os.getpid(), port=5000)
    return Stored(lambda: (found := known.find()) and found.pid, one_of(None))


def damaged(content, rng):
    place = rng.randrange(len(content))
    if rng.random() < 0.25:
        return content[:place], f"cut at {place}"
    bit = rng.randrange(8)
    return content[:place] + bytes([content[place] ^ 1 << bit]) + content[
        place + 1 :
    ], f"bit {bit} of {place}"


@pytest.mark.parametrize("store", CASES)
def test_damage_is_noticed_or_harmless(store, tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(home := tmp_path / "home"))
    home.mkdir()
    stored = store(home)
    original = stored.read()
    files = {file: file.read_bytes() for file in sorted(home.rglob("*")) if file.is_file()}
    files = {file: content for file, content in files.items() if content and "lock" not in file.name}
    assert original and files
    for file, content in files.items():
        rng = random.Random(f"{SEED} {store.__name__} {file.name}")
        for _ in range(TRIALS):
            changed, how = damaged(content, rng)
            file.write_bytes(changed)
            try:
                answer = stored.read()
            except UserError:
                answer = REFUSED
            assert answer == original or stored.allows(answer, original), f"{file.relative_to(home)}: {how}"
            for other, intact in files.items():
                other.parent.mkdir(exist_ok=True)
                other.write_bytes(intact)

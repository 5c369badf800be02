"""A runtime that runs jobs in this process, for testing what flows decide.

Converting, preparing, exporting and publishing are real. A model is the tiny one with a number beside it,
its skill: training sets that to `train.seed` percent, and it answers that share of the rows.
"""

import shutil
from pathlib import Path

from omnigrpo.core.checkpoints.convert import convert, export
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data.prepare import prepare
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.evaluation.result import Evaluation, ScoredRow, SetResult
from omnigrpo.infra.jobs import specs
from omnigrpo.infra.jobs.folder import JobFolder, Outcome
from omnigrpo.pipelines import publish
from tests.support.scores import RESPONSES

BASE_SKILL = 20


class ScriptedRuntime:
    def __init__(self):
        self.health_problems, self.handicap, self.jobs = [], 0, []

    def provenance(self):
        return {"image": "omnigrpo:test", "image_digest": "sha256:abc"}

    def attach(self, key):
        return None

    def submit(self, request):
        self.jobs.append(stage := request.module.rpartition(".")[2])
        folder = JobFolder(request.folder)
        spec = folder.read_spec(getattr(specs, f"{stage.capitalize()}Spec", specs.Spec))
        spec.out.mkdir(exist_ok=True)
        folder.journal.begin_attempt()
        summary = publish.main(spec, folder.journal) if stage == "publish" else getattr(self, stage)(spec)
        folder.write_outcome(Outcome(summary=summary or {}))
        return Finished()

    def convert(self, spec):
        convert(model := resolve_model(spec.recipe.model), spec.out)
        copy_skill(model.weights_folder(), spec.out)

    def prepare(self, spec):
        prepare(spec.recipe, spec.out)

    def train(self, spec):
        ours = shutil.ignore_patterns("manifest.json", "lineage", "journal")
        shutil.copytree(spec.checkpoint, spec.out, ignore=ours, dirs_exist_ok=True)
        (spec.out / "skill").write_text(str(spec.recipe.train.seed))
        next_row = spec.recipe.train.first_row + 8
        return {"next_row": next_row, "median_tmpe": 1.1, "health_problems": self.health_problems}

    def export(self, spec):
        export(spec.checkpoint, spec.out)
        copy_skill(spec.checkpoint, spec.out)

    def evaluate(self, spec):
        file = resolve_model(spec.recipe.model).weights_folder() / "skill"
        skill = (int(file.read_text()) if file.exists() else BASE_SKILL) - self.handicap
        sets = {name: answered(rows, skill) for name, rows in PreparedData(spec.data).held_out.items()}
        (evaluation := Evaluation(sets)).save(spec.out)
        return evaluation.summary()


class Finished:
    id = "finished"

    def status(self):
        return "succeeded"

    def read_log(self):
        return ""


def copy_skill(source: Path, out: Path):
    if (source / "skill").exists():
        shutil.copy(source / "skill", out)


def answered(rows, skill):
    rights = [100 * index < skill * len(rows) for index in range(len(rows))]
    return SetResult(
        [
            ScoredRow(index, row.id, row.images[0].key, row.question, row.answer, "", RESPONSES[right])
            for index, (row, right) in enumerate(zip(rows, rights, strict=True))
        ]
    )

import pytest

from omnigrpo.core.data import prepare as library
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.infra.jobs.specs import PrepareSpec
from omnigrpo.pipelines.prepare import prepare
from tests.support import data as sets


@pytest.mark.usefixtures("ray_driver")
def test_preparing_on_ray_gives_what_one_process_gives(tmp_path, journal, monkeypatch):
    source = sets.mmpr(tmp_path / "source", sets.facts(40))
    expected = sets.prepared(source, tmp_path)
    monkeypatch.setattr(library, "_BATCH_IMAGES", 3)
    spec = PrepareSpec(recipe=sets.recipe_for(source), out=tmp_path / "out", work=tmp_path / "work")
    spec.out.mkdir()

    summary = prepare(spec, journal)

    assert (summary["kept"], summary["dropped"]) == (40, {"duplicate": 40})
    assert sets.every_example(PreparedData(spec.out)) == sets.every_example(expected)
    assert len(list((spec.out / "images").iterdir())) == 7
    assert journal.read_entries()[0][0]["metrics"]["data/kept"] == 40

import shutil
import subprocess
import sys

import pytest

from omnigrpo.core.data.prepare import prepare
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.data.source import data_identity, pin_sources, prepare_inputs
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.data import DataSettings
from omnigrpo.core.recipes.recipe import Recipe
from tests.support import data as sets
from tests.support.data import contents, expected_contents, facts, prepared, recipe_for
from tests.support.hub import NEW, OLD, local_hub


def identity(source):
    return data_identity(DataSettings(source=str(source)))


@pytest.mark.parametrize("layout", [sets.clevr, sets.hub_cogent, sets.mmpr])
def test_the_identity_follows_rows_and_images_and_nothing_else(layout, tmp_path):
    first = identity(layout(tmp_path / "a", facts()))
    sets.write(shutil.copytree(tmp_path / "a", tmp_path / "moved") / "README.md", "unrelated")
    assert identity(tmp_path / "moved") == first
    assert identity(layout(tmp_path / "b", [*facts()[:-1], (5, "Question 11?", "9")])) != first


def test_repainting_an_image_changes_the_identity(tmp_path):
    first = identity(source := sets.own_csv(tmp_path, facts()))
    sets.write(tmp_path / "pictures/3.png", sets.png(77))
    assert identity(source) != first


@pytest.mark.parametrize(
    ("section", "keys", "matters"),
    [
        ("rewards", {"weights": {"exact": 1}, "timeout_s": 9}, False),
        ("train", {"steps": 3}, False),
        ("generation", {"max_new_tokens": 3}, False),
        ("rewards", {"answer_format": "boxed"}, True),
        ("rewards", {"think": True}, True),
        ("model", {"context": 99}, True),
        ("model", {"source": "random:tiny-smolvlm"}, True),
        ("generation", {"max_images": 1}, True),
        ("data", {"held_out_share": 0.5}, True),
        ("data", {"synthetic": {"seed": 1}}, True),
    ],
)
def test_the_key_depends_only_on_what_preparation_reads(section, keys, matters):
    recipe = {"model": {"source": "random:tiny-omni"}}
    changed = recipe | {section: recipe.get(section, {}) | keys}
    assert (prepare_inputs(Recipe(**recipe)) != prepare_inputs(Recipe(**changed))) == matters


@pytest.mark.parametrize(
    "source", ["/no/such/folder", "rows.csv", "tests/nothing", "synthetic:other", "ftp://x/y"]
)
def test_a_source_that_is_nothing_is_refused_without_asking_the_hub(source):
    with pytest.raises(UserError, match="There is no data at"):
        identity(source)


def test_keys_are_computed_without_torch():
    code = "import sys, omnigrpo.core.data.source; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(tmp_path, monkeypatch) as server:
        sets.own_csv(server.commits / OLD, facts(6))
        sets.hub_cogent(server.commits / NEW, facts())
        yield server


def test_a_hub_data_set_is_read_at_the_commit_that_was_pinned(hub, tmp_path, monkeypatch):
    assert pin_sources(DataSettings(source="owner/shapes")).source == f"owner/shapes@{NEW}"
    assert identity("owner/shapes@v1") == identity(f"owner/shapes@{OLD}") != identity("owner/shapes")
    assert contents(prepared("owner/shapes", tmp_path)) == expected_contents(facts())
    # Here the images are files of their own, and so links into the cache.
    assert contents(prepared("owner/shapes@v1", tmp_path)) == expected_contents(facts(6))

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert contents(prepared("owner/shapes", tmp_path)) == expected_contents(facts())


@pytest.mark.parametrize(
    ("source", "cause"), [("owner/typo", "neither a path"), ("owner/shapes@v9", "no revision")]
)
def test_what_the_hub_lacks_is_refused(hub, source, cause):
    with pytest.raises(UserError, match=cause):
        identity(source)


@pytest.mark.parametrize(("layout", "name"), [(sets.mmpr, ""), (sets.own_csv, "/rows.csv")])
def test_a_source_on_s3_gives_what_its_folder_gives(layout, name, bucket, tmp_path):
    import boto3

    from omnigrpo.infra.storage.s3 import S3Remote

    layout(folder := tmp_path / "source", facts())
    client = boto3.client("s3")
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        client.put_object(Bucket=bucket, Key=f"sets/one/{file.relative_to(folder)}", Body=file.read_bytes())
    recipe = recipe_for(f"s3://{bucket}/sets/one{name}")
    prepare(recipe, tmp_path / "out", remote=S3Remote())
    assert contents(PreparedData(tmp_path / "out")) == expected_contents(facts())

    first = data_identity(recipe.data, S3Remote())
    client.put_object(Bucket=bucket, Key="sets/one/pictures/0.png", Body=sets.png(77))
    assert data_identity(recipe.data, S3Remote()) != first

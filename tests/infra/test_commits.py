import subprocess

import omnigrpo
from omnigrpo.infra.host.code_fingerprint import commit_tags


def test_the_working_directorys_commit_is_recorded_with_whether_it_was_changed(tmp_path, monkeypatch):
    def git(*arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *who, *arguments], text=True).strip()

    def recorded():
        return [commit_tags().get(f"project.{name}") for name in ("commit", "dirty")]

    monkeypatch.chdir(tmp_path)
    assert recorded() == [None, None]
    (tmp_path / "recipe.yaml").write_text("name: first")
    for command in ("init -q", "add .", "commit -qm first"):
        git(*command.split())
    assert recorded() == [git("rev-parse", "HEAD"), "false"]
    (tmp_path / "recipe.yaml").write_text("name: second")
    assert recorded() == [git("rev-parse", "HEAD"), "true"]
    assert commit_tags().get("mlflow.source.git.commit") != git("rev-parse", "HEAD")


def test_outside_a_checkout_the_commit_is_the_one_that_the_image_was_built_from(tmp_path, monkeypatch):
    monkeypatch.setattr(omnigrpo, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMNIGRPO_COMMIT", raising=False)
    assert commit_tags() == {}
    monkeypatch.setenv("OMNIGRPO_COMMIT", "abc123")
    assert commit_tags() == {"mlflow.source.git.commit": "abc123"}
    monkeypatch.setenv("OMNIGRPO_COMMIT", "abc123-dirty")
    assert commit_tags() == {"mlflow.source.git.commit": "abc123", "mlflow.source.git.dirty": "true"}

import subprocess

from omnigrpo.infra.commits import commit_tags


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

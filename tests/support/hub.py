"""The few routes of the hub that a download uses, for the data set or model `owner/shapes`."""

import hashlib
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from tests.support.http import Handler, serving

OLD, NEW = "a" * 40, "b" * 40


class Hub(Handler):
    def answer(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api")
        path = path.removeprefix("/datasets").removeprefix("/models")
        if self.server.is_limited(path):
            return 429, b""
        if not path.startswith("/owner/shapes"):
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        route, revision, *name = path.split("/")[3:] or ["revision", "main"]
        if not (commit := {"main": self.server.main, "v1": OLD, OLD: OLD, NEW: NEW}.get(revision)):
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        folder = self.server.commits / commit
        files = {
            str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()
        }
        oids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if route == "resolve":
            name = "/".join(name)
            return 200, files[name], {"X-Repo-Commit": commit, "ETag": oids[name]}
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": oids[name]} for name in files]
        info = {"id": "owner/shapes", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 200, tree if route == "tree" else info


@contextmanager
def local_hub(folder, monkeypatch):
    """Serves `commits / OLD` and `commits / NEW`, to a client with an empty cache."""
    with serving(Hub, commits=folder / "commits", main=NEW, is_limited=lambda path: False) as server:
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server

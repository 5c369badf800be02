"""The tree that holds the cards: a clone, an export of one, or an installed package."""

import datetime
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal

from omnigrpo.core.errors import UserError
from omnigrpo.core.git import git
from omnigrpo.core.recipes.loading import SHIPPED, load_recipe
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.verification.card import Card, Setup, read_card

LIBRARY = "omnigrpo/core"
CARDS = f"{LIBRARY}/cards/shipped"
RECIPES = f"{LIBRARY}/recipes/shipped"
SUPPORT_TABLE, CATALOG = "docs/support.md", "docs/catalog.json"
# One verification writes these, and must not make the tree dirty for the next.
_BUT_WHAT_WE_WRITE = ("--", ".", *(f":(exclude){path}" for path in (CARDS, SUPPORT_TABLE, CATALOG)))
_COMMITS_SEARCHED = 500


@dataclass(frozen=True)
class Checkout:
    root: Path = Path(__file__).resolve().parents[3]

    @property
    def card_names(self) -> list[str]:
        return sorted(file.stem for file in (self.root / CARDS).glob("[!.]*.yaml"))

    @property
    def has_docs(self) -> bool:
        """An installed package has none, nor has the tree in an image."""
        return (self.root / "docs/cards.md").is_file()

    def card_file(self, name: str) -> Path:
        if name not in self.card_names:
            raise UserError(f"There is no card {name!r}. Choose one of: {', '.join(self.card_names)}.")
        return self.root / CARDS / f"{name}.yaml"

    def cards(self) -> dict[str, Card]:
        return {name: read_card(self.card_file(name)) for name in self.card_names}

    def setup(self, card: str, name: str) -> Setup:
        setups = read_card(self.card_file(card)).setups
        if name not in setups:
            raise UserError(f"The card {card} has no setup {name!r}. Choose one of: {', '.join(setups)}.")
        return setups[name]

    def recipe(self, name: str, overrides: Sequence[str]) -> Recipe:
        """By its name where that is this file, as `cluster.gpu` fits only such a recipe to the hardware."""
        file = self.root / RECIPES / f"{name}.yaml"
        return load_recipe(name if file.parent == SHIPPED.resolve() and file.exists() else file, overrides)

    @cached_property
    def history(self) -> Literal["full", "shallow", "none"]:
        """A package that lies inside somebody else's repository has none."""
        top = git(self.root, "rev-parse", "--show-toplevel")
        if not top or Path(top).resolve() != self.root.resolve():
            return "none"
        return "shallow" if git(self.root, "rev-parse", "--is-shallow-repository") == "true" else "full"

    def commit_date(self, commit: str) -> datetime.date | None:
        """None if HEAD does not descend from it: a fresh clone would lack a commit that was rebased away."""
        if self.history == "none" or git(self.root, "merge-base", "--is-ancestor", commit, "HEAD") is None:
            return None
        seconds = int(self._git("show", "--no-patch", "--no-show-signature", "--format=%ct", commit))
        return datetime.datetime.fromtimestamp(seconds, datetime.UTC).date()

    def recipe_text(self, name: str, commit: str) -> str | None:
        return git(self.root, "cat-file", "blob", f"{commit}:{RECIPES}/{name}.yaml")

    def clean_commit(self) -> str:
        commit = self._git("rev-parse", "--verify", "HEAD")
        self.require_unchanged(commit)
        return commit

    def require_unchanged(self, commit: str) -> None:
        changed = self._git("diff", "--name-only", commit, *_BUT_WHAT_WE_WRITE).splitlines()
        changed += self._git("ls-files", "--others", "--exclude-standard", *_BUT_WHAT_WE_WRITE).splitlines()
        if changed:
            more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
            raise UserError(
                f"The tree is dirty, so commit {commit[:12]} is not the code that runs: "
                f"{', '.join(changed[:5])}{more}. Commit or stash that, then verify."
            )

    def library_hash(self) -> str:
        """Of the library's files as they are on disk. It needs no git."""
        names = (file.relative_to(self.root).as_posix() for file in (self.root / LIBRARY).rglob("*"))
        return _hash_of((name, _blob_id(self.root / name)) for name in names if _is_code(name))

    def commit_with_library(self, library_hash: str) -> str:
        for commit in self._git("rev-list", f"-{_COMMITS_SEARCHED}", "HEAD", "--", LIBRARY).split():
            entries = (line.split() for line in self._git("ls-tree", "-r", commit, LIBRARY).splitlines())
            if _hash_of((name, blob) for _, _, blob, name, *_ in entries if _is_code(name)) == library_hash:
                return commit
        raise UserError(
            f"No commit of this branch has the {LIBRARY} that the record ran, so its tree was dirty or its "
            "commit is missing here. Commit or fetch exactly that code, or run again from a clean tree."
        )

    @property
    def lock_file(self) -> Path:
        return Path(self._git("rev-parse", "--absolute-git-dir")) / "omnigrpo-cards.lock"

    def _git(self, *arguments: str) -> str:
        if self.history == "none" or (output := git(self.root, *arguments)) is None:
            raise UserError(
                f"An item names its commit, but git cannot read a history in {self.root}. "
                "Run this from a clone of omnigrpo, installed with `make install`."
            )
        return output


def _is_code(name: str) -> bool:
    path = PurePosixPath(name)
    return (
        path.suffix in (".py", ".yaml") and not path.name.startswith(".") and not path.is_relative_to(CARDS)
    )


def _blob_id(file: Path) -> str:
    """As git names the content, so that a commit's files need not be read."""
    content = file.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _hash_of(blobs: Iterable[tuple[str, str]]) -> str:
    return hashlib.sha256("".join(f"{blob} {name}\n" for name, blob in sorted(blobs)).encode()).hexdigest()

"""The tree that holds the verification cards and the code: a clone, an export, or an installed package."""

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
from omnigrpo.core.verification.card import Setup, VerificationCard, read_card

PACKAGE, LIBRARY = "omnigrpo", "omnigrpo/core"
CARDS = f"{LIBRARY}/cards/shipped"
RECIPES = f"{LIBRARY}/recipes/shipped"
SUPPORT_TABLE, CATALOG = "docs/support.md", "docs/catalog.json"
# git has these at the top of the tree. The package has links to them in a clone, and copies in a wheel.
_LINKED = ("flows", "tasks", "pipelines", "infra")
# `cards fill` writes these, and must not make the tree dirty for the next verification.
_EXCEPT_CARDS = ("--", ".", *(f":(exclude){path}" for path in (CARDS, SUPPORT_TABLE, CATALOG)))
_COMMITS_SEARCHED = 500


@dataclass(frozen=True)
class Checkout:
    root: Path = Path(__file__).resolve().parents[3]

    @property
    def card_names(self) -> list[str]:
        return sorted(file.stem for file in (self.root / CARDS).glob("[!.]*.yaml"))

    @property
    def has_docs(self) -> bool:
        """Whether the generated pages are here. An installed package and an image have none."""
        return (self.root / SUPPORT_TABLE).is_file()

    def card_file(self, name: str) -> Path:
        if name not in self.card_names:
            choices = ", ".join(self.card_names)
            raise UserError(f"There is no verification card {name!r}. Choose one of: {choices}.")
        return self.root / CARDS / f"{name}.yaml"

    def cards(self) -> dict[str, VerificationCard]:
        return {name: read_card(self.card_file(name)) for name in self.card_names}

    def setup(self, card: str, name: str) -> Setup:
        setups = read_card(self.card_file(card)).setups
        if name not in setups:
            raise UserError(f"The card {card} has no setup {name!r}. Choose one of: {', '.join(setups)}.")
        return setups[name]

    def recipe(self, name: str, overrides: Sequence[str]) -> Recipe:
        """Load this tree's recipe: by name if possible, as `cluster.gpu` adapts only a named recipe."""
        file = self.root / RECIPES / f"{name}.yaml"
        return load_recipe(name if file.parent == SHIPPED.resolve() and file.exists() else file, overrides)

    @cached_property
    def history(self) -> Literal["full", "shallow", "none"]:
        """How much git history is here. A package inside another project's repository has none."""
        top = git(self.root, "rev-parse", "--show-toplevel")
        if not top or Path(top).resolve() != self.root.resolve():
            return "none"
        return "shallow" if git(self.root, "rev-parse", "--is-shallow-repository") == "true" else "full"

    def commit_date(self, commit: str) -> datetime.date | None:
        """Return the commit's date, or None if it is no ancestor of HEAD, as a fresh clone would lack it."""
        if self.history == "none" or git(self.root, "merge-base", "--is-ancestor", commit, "HEAD") is None:
            return None
        seconds = int(self._git("show", "--no-patch", "--no-show-signature", "--format=%ct", commit))
        return datetime.datetime.fromtimestamp(seconds, datetime.UTC).date()

    def recipe_text(self, name: str, commit: str) -> str | None:
        return git(self.root, "cat-file", "blob", f"{commit}:{RECIPES}/{name}.yaml")

    def head(self) -> str | None:
        return None if self.history == "none" else git(self.root, "rev-parse", "--verify", "HEAD")

    def changed_files(self, commit: str) -> list[str]:
        """List the files that differ from the commit or are untracked, except the cards and their pages."""
        changed = self._git("diff", "--name-only", commit, *_EXCEPT_CARDS).splitlines()
        return changed + self._git("ls-files", "--others", "--exclude-standard", *_EXCEPT_CARDS).splitlines()

    def code_hash(self, folder: str) -> str:
        """Hash the code of PACKAGE or of LIBRARY as it is on disk. This needs no git."""
        walk = (self.root / folder).walk(follow_symlinks=True)
        names = ((at / name).relative_to(self.root).as_posix() for at, _, files in walk for name in files)
        return _hash_of((name, _blob_id(self.root / name)) for name in names if _is_code(name))

    def commit_with_code(self, folder: str, code_hash: str, preferred: str | None = None) -> str:
        """Find a commit of this branch whose `folder` has this hash: `preferred`, or else the newest."""
        paths = (folder, *_LINKED) if folder == PACKAGE else (folder,)
        commits = self._git("rev-list", f"-{_COMMITS_SEARCHED}", "HEAD", "--", *paths).split()
        for commit in [preferred, *commits] if preferred and self.commit_date(preferred) else commits:
            entries = (line.split() for line in self._git("ls-tree", "-r", commit, *paths).splitlines())
            blobs = ((f"{PACKAGE}/{it[3].removeprefix(f'{PACKAGE}/')}", it[2]) for it in entries)
            if _hash_of((name, blob) for name, blob in blobs if _is_code(name)) == code_hash:
                return commit
        raise UserError(
            f"No commit of this branch has the code of {folder}/ that the record ran, so its tree was dirty "
            "or its commit is missing here. Commit or fetch exactly that code, or verify from a clean tree."
        )

    @property
    def lock_file(self) -> Path:
        return Path(self._git("rev-parse", "--absolute-git-dir")) / "omnigrpo-cards.lock"

    def _git(self, *arguments: str) -> str:
        if self.history == "none" or (output := git(self.root, *arguments)) is None:
            raise UserError(
                f"A verified item names its commit, but git cannot read a history in {self.root}. "
                "Run this from a clone of omnigrpo, installed with `make install`."
            )
        return output


def _is_code(name: str) -> bool:
    path = PurePosixPath(name)
    return (
        path.suffix in (".py", ".yaml") and not path.name.startswith(".") and not path.is_relative_to(CARDS)
    )


def _blob_id(file: Path) -> str:
    """Compute git's id for the content, so that it can be compared without reading a commit's files."""
    content = file.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _hash_of(blobs: Iterable[tuple[str, str]]) -> str:
    return hashlib.sha256("".join(f"{blob} {name}\n" for name, blob in sorted(blobs)).encode()).hexdigest()

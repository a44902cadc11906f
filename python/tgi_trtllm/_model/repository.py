"""A folder or a Hub repository, behind one interface."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tgi_trtllm._errors import UserError
from tgi_trtllm._model import hub

GGUF_HINT = "That format is not supported: use the checkpoint that it was made from."


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None
    folder: Path | None
    """None for a Hub repository."""

    @classmethod
    def find(cls, name: str, revision: str | None) -> "Repository":
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(name, revision, _snapshot_in(path, revision) or path)
        if path.suffix.lower() == ".gguf":
            raise UserError(f"{name} is a GGUF file. {GGUF_HINT}")
        if path.exists():
            raise UserError(f"{name} is a file. Give the folder that holds the model's files.")
        if "://" in name:
            raise UserError(f"{name} is a URL. Give a Hub id of the form owner/name, or a folder.")
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise UserError(f"There is no folder {name}. In a container, check that it is mounted.")
        return cls(name, revision, None)

    def files(self, patterns: Iterable[str] = ("*",)) -> list[str]:
        if self.folder is None:
            return hub.matching(hub.list_files(self.name, self.revision), patterns)
        found = {path for pattern in patterns for path in self.folder.glob(pattern)}
        return sorted(path.relative_to(self.folder).as_posix() for path in found if path.is_file())

    def fetch(self, patterns: Iterable[str]) -> Path:
        """A folder that holds every matching file."""
        return self.folder or hub.download(self.name, self.revision, patterns)

    def keep(self) -> None:
        """Says that what was fetched is whole, so that it may replace an older commit offline."""
        if self.folder is None:
            hub.keep(self.name, self.revision)


def _snapshot_in(folder: Path, revision: str | None) -> Path | None:
    """Finds a revision in one repository's folder of a Hub cache, mounted under any name."""
    revision = revision or "main"
    reference = folder / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshot = folder / "snapshots" / commit
    return snapshot if snapshot.is_dir() else None

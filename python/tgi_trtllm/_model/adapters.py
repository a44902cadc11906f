"""From the LoRA adapters that the user named to folders on this machine."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tgi_trtllm._errors import UserError
from tgi_trtllm._model import hub
from tgi_trtllm._model.files import read_json, refuse_lfs_pointer
from tgi_trtllm._model.repository import Repository
from tgi_trtllm._options.adapters import parse_adapters

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PICKLE_FILE = "adapter_model.bin"


@dataclass(frozen=True)
class AdapterSource:
    name: str
    source: str
    """As the user gave it."""
    folder: str

    def rank(self) -> int:
        """The largest that the config names. The backend finds what else is wrong with it."""
        config = read_json(Path(self.folder, CONFIG_FILE))
        pattern = config.get("rank_pattern")
        ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
        return max((rank for rank in ranks if isinstance(rank, int)), default=0)

    def changes(self, module: str) -> bool:
        """Whether a tensor's path has that name in it."""
        try:
            with safe_open(Path(self.folder, WEIGHTS_FILE), "numpy") as file:
                return any(module in name.split(".") for name in file.keys())  # noqa: SIM118
        except (OSError, SafetensorError):  # The backend reports it.
            return False


def resolve_adapters(listed: str | None) -> tuple[AdapterSource, ...]:
    """Downloads what `--lora-adapters` lists."""
    sources = parse_adapters(listed).items()
    return tuple(AdapterSource(name, source, _fetch(source)) for name, source in sources)


def fetch_latest_adapter(source: str) -> str:
    """For a running server, which may have loaded an older commit of the same branch."""
    repository = _repository(source)
    hub.forget(repository.name, repository.revision)
    return _fetch(source)


@hub.or_last_whole_copy
def _fetch(source: str) -> str:
    repository = _repository(source)
    if repository.files([WEIGHTS_FILE, _PICKLE_FILE]) == [_PICKLE_FILE]:
        raise UserError(
            f"{source} has its weights as a pickle ({_PICKLE_FILE}). Load it with PEFT and save it "
            "again, which writes safetensors."
        )
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not repository.files([name]):
            raise UserError(
                f"{source} has no {name}. Give a LoRA adapter as PEFT's save_pretrained writes it."
            )
    folder = repository.fetch([CONFIG_FILE, WEIGHTS_FILE])
    refuse_lfs_pointer(folder / WEIGHTS_FILE)
    repository.keep()
    return str(folder.absolute())


def _repository(source: str) -> Repository:
    name, _, revision = source.partition("@")
    if Path(source).expanduser().is_dir():
        name, revision = source, ""
    return Repository.find(name, revision or None)

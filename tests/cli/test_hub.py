"""Hub ids, through the real huggingface-hub."""

import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, scan_cache_dir, snapshot_download

from tests.cli.folders import model_files
from tests.cli.hub import Hub, commit_of
from tests.support.models import model_folder
from tgi_trtllm._cli.app import app
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.adapters import fetch_latest_adapter
from tgi_trtllm._model.hub import _listings, faults
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._runtime import plan

SMALL_FILES = {"config.json", "tokenizer.json", "tokenizer_config.json"}
SHARDS = {"model-1.safetensors": "1", "model-2.safetensors": "2"}
UNWANTED = ["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "modeling.py"]
REPOSITORIES = {
    "team/model": {
        "main": model_files(
            **SHARDS,
            **{"model.safetensors.index.json": {"weight_map": dict(enumerate(SHARDS))}},
            **{name: name for name in UNWANTED},
        ),
        "v2": model_files(config_json={"model_type": "mistral"}),
    },
    "team/draft": {"main": {"config.json": b"{}", "model.safetensors": b"3"}},
    "team/pickled": {"main": model_files(**{"pytorch_model.bin": "4", "modeling.py": "5"})},
    "team/moving": {
        "main": model_files(**{"model.safetensors": "before"}),
        "pushed": model_files(**{"model.safetensors": "after"}),
    },
    "team/lora": {
        "main": {"adapter_config.json": b'{"r": 8}', "adapter_model.safetensors": b"6"},
        "v2": {
            "adapter_config.json": b'{"r": 8, "rank_pattern": {"q_proj": 48}}',
            "adapter_model.safetensors": b"7",
            "optimizer.pt": b"8",
        },
    },
    "team/torn": {"main": model_files() | {"model.safetensors": None}},
    "team/gated": {"main": model_files()},
}


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A huggingface-hub that kept its own address must fail the test, not ask the real Hub."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"looked up {host}")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(REPOSITORIES) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # Before 1.0, the second has its own copy.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub
        hub.shutdown()
    _listings.clear()


def start(model_id, backend="embedded", **options):
    _listings.clear()
    return plan(RuntimeOptions.of(model_id, backend=backend, **options))


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    model = start("team/model").model
    assert model.revision == commit_of("main")
    assert sorted(hub.downloads) == sorted([*SMALL_FILES, *SHARDS, "model.safetensors.index.json"])
    hub.downloads.clear()
    assert start("team/model").model == model
    assert hub.downloads == []


@pytest.mark.parametrize("options", [{"random_weights": True}, {"backend": "synthetic"}])
def test_weights_that_would_not_be_used_stay_on_the_hub(hub, options):
    start("team/model", **options)
    assert set(hub.downloads) == SMALL_FILES


def test_download_fetches_what_serve_needs(hub, monkeypatch, capsys):
    app(["download", "team/model", "--draft-model-id", "team/draft"], standalone_mode=False)
    drafts = REPOSITORIES["team/draft"]["main"]
    needed = [*SMALL_FILES, *SHARDS, "model.safetensors.index.json", *drafts]
    assert sorted(hub.downloads) == sorted(needed)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    planned = start("team/model", draft_model_id="team/draft", speculate=1)
    assert capsys.readouterr().out == f"{planned.model.folder}\n"


def test_revision(hub):
    model = start("team/model", revision="v2", random_weights=True).model
    assert (model.revision, model.config) == (commit_of("v2"), {"model_type": "mistral"})


def test_a_mirror_need_not_list_folders(hub):
    hub.lists_folders = False
    folder = start("team/model").model.folder
    assert {name: (folder / name).read_text() for name in SHARDS} == SHARDS


def test_the_tests_own_models_come_from_such_a_mirror_too(hub):
    hub.lists_folders = False
    folder = model_folder.__wrapped__("team/model")
    expected = {*SMALL_FILES, *SHARDS, "model.safetensors.index.json"}
    assert {path.name for path in folder.iterdir()} == expected


def test_a_push_between_the_config_and_the_weights_changes_nothing(hub, monkeypatch):
    hub.on_download = lambda name: hub.branches.update(main="pushed")
    model = start("team/moving").model
    assert model.revision == commit_of("main")
    assert (model.folder / "model.safetensors").read_text() == "before"

    pushed = start("team/moving").model
    assert (pushed.folder / "model.safetensors").read_text() == "after"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start("team/moving").model == pushed


def test_shards_are_downloaded_side_by_side(hub):
    all_asked_for = threading.Barrier(len(SHARDS), timeout=60)
    hub.on_download = lambda name: name in SHARDS and all_asked_for.wait()
    start("team/model")
    assert not all_asked_for.broken


def test_a_listed_file_that_is_not_served_is_named(hub):
    with pytest.raises(UserError, match=r"Could not download model\.safetensors from team/torn"):
        start("team/torn")


@pytest.mark.parametrize("revision", ["v2", commit_of("v2")])
def test_a_revision_that_was_first_fetched_by_commit_is_found_offline(hub, monkeypatch, revision):
    start("team/model", revision=commit_of("v2"), random_weights=True)
    online = start("team/model", revision=revision, random_weights=True).model
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start("team/model", revision=revision, random_weights=True).model == online


def test_a_cache_that_another_program_filled_in_part_is_used_offline(hub, monkeypatch):
    folder = snapshot_download("team/model", allow_patterns=["*.json", "model-*"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start("team/model").model.folder == Path(folder)


def test_a_draft_model_is_downloaded(hub):
    options = start("team/model", draft_model_id="team/draft", speculate=3).options
    assert (options.draft_model / "model.safetensors").read_bytes() == b"3"


def test_code_and_pickles_are_downloaded_only_when_trusted(hub):
    with pytest.raises(UserError, match="--trust-remote-code"):
        start("team/pickled")
    assert set(hub.downloads) == SMALL_FILES
    start("team/pickled", trust_remote_code=True)
    assert set(hub.downloads) == {*SMALL_FILES, "pytorch_model.bin", "modeling.py"}


@pytest.mark.parametrize(
    ("model_id", "revision", "message"),
    [
        ("team/gated", None, "team/gated is gated.*HF_TOKEN"),
        ("team/modle", None, "team/modle is not a folder.*spelling"),
        ("team/model", "v3", "no branch, tag or commit 'v3'"),
        ("team/my model", None, "neither a folder nor a Hub id"),
        ("/data/model", None, "no folder /data/model"),
    ],
)
def test_a_wrong_name_is_explained(hub, model_id, revision, message):
    with pytest.raises(UserError, match=message):
        start(model_id, revision=revision)


@pytest.mark.parametrize("why", ["HF_HUB_OFFLINE is set", "the Hub cannot be reached"])
def test_without_the_hub_the_cache_is_used(hub, monkeypatch, why):
    online = start("team/model").model
    if "OFFLINE" in why:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.shutdown()
        hub.server_close()
    assert start("team/model").model == online
    with pytest.raises(UserError, match=f"team/draft is neither a folder nor in the cache.*{why}"):
        start("team/draft")


@pytest.fixture
def waits(monkeypatch):
    """Our pauses between tries, which take no time."""
    waits = []
    clock = SimpleNamespace(sleep=waits.append, monotonic=lambda: sum(waits))
    monkeypatch.setattr(faults, "time", clock)
    return waits


def failing(part_of_path, status, headers=None, times=10**6, method=None):
    left = iter(range(times))

    def fault(asked, path):
        if part_of_path in path and method in (None, asked) and next(left, None) is not None:
            return status, headers or {}

    return fault


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, 503])
def test_a_whole_cache_starts_whatever_the_hub_answers(hub, waits, caplog, status):
    online = start("team/model").model
    hub.fault = failing("", status, {"Retry-After": 200})
    assert start("team/model").model == online
    assert f"cached copy of team/model, because the Hub answers with status {status}" in caplog.text
    assert waits == []


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"RateLimit": '"api";r=0;t=55'}, [55, 55]),
        (429, {"RateLimit": '"api";r=40;t=55'}, [1, 2]),
        (429, {"Retry-After": 7}, [7, 7]),
        (503, {}, [1, 2]),
    ],
)
def test_a_passing_fault_is_waited_out(hub, waits, status, headers, expected):
    hub.fault = failing("/api/", status, headers, times=2)
    assert start("team/model").model.revision == commit_of("main")
    assert waits == expected


@pytest.mark.parametrize(("method", "status"), [("HEAD", 429), ("HEAD", 503), ("GET", 502)])
def test_a_passing_fault_in_a_download_is_waited_out(hub, waits, method, status):
    hub.fault = failing("model-2", status, times=1, method=method)
    assert (start("team/model").model.folder / "model-2.safetensors").read_text() == "2"


@pytest.mark.parametrize(
    ("status", "message"), [(503, "answers with status 503"), (403, "forbids access")]
)
def test_a_lasting_fault_is_named(hub, waits, status, message):
    hub.fault = failing("", status)
    with pytest.raises(UserError, match=message):
        start("team/model")
    assert sum(waits) <= 20


@pytest.mark.parametrize("revision", [None, commit_of("main")])
@pytest.mark.parametrize("lost", ["tokenizer_config.json", "model-2.safetensors"])
def test_a_download_that_was_cut_short_is_never_served(hub, lost, revision):
    hub.fault = failing(lost, 400)
    with pytest.raises(UserError, match=f"Could not download {lost}"):
        start("team/model", revision=revision)
    hub.fault = failing("", 400)
    with pytest.raises(UserError, match=f"cached copy of team/model lacks {lost}"):
        start("team/model", revision=revision)

    hub.fault = failing("", 400, times=0)
    options = RuntimeOptions.of("team/model", backend="embedded", revision=revision)
    assert (plan(options).model.folder / lost).exists()
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


@pytest.mark.parametrize("lost", ["tokenizer_config.json", "model.safetensors"])
def test_a_new_commit_replaces_the_cached_one_only_when_it_is_whole(hub, monkeypatch, lost):
    before = start("team/moving").model
    hub.branches.update(main="pushed")
    hub.fault = failing(f"{commit_of('pushed')}/{lost}", 403)
    assert start("team/moving").model == before
    start("team/moving", random_weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start("team/moving").model == before


def test_adapters_come_by_revision_and_set_the_rank(hub):
    def weights(folder):
        return Path(folder, "adapter_model.safetensors").read_text()

    planned = start("team/model", "synthetic", lora_adapters="team/lora@v2, old=team/lora,")
    found = [(adapter.name, weights(adapter.folder)) for adapter in planned.adapters]
    assert found == [("team/lora", "7"), ("old", "6")]
    assert planned.options.max_lora_rank == 48
    assert "optimizer.pt" not in hub.downloads

    hub.branches["main"] = "v2"
    assert weights(fetch_latest_adapter("team/lora")) == "7"
    hub.branches.clear()
    with pytest.raises(UserError, match=r"team/draft has no adapter_config\.json"):
        start("team/model", "synthetic", lora_adapters="team/draft")

"""Whatever its files, a tokenizer gives the ids of transformers' AutoTokenizer."""

import io
import json
import shutil
import sys

import pytest
import sentencepiece
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests.cli.folders import CORPUS, described, tokenizer_json, write_model
from tests.support.server import run_cli
from tgi_trtllm._errors import UserError

pytestmark = pytest.mark.usefixtures("empty_cache")

TEXTS = [*CORPUS, " a  1", "<s>The river</s> <end> boat <tool> tea<pad>", "word " * 40]


def added(content, **flags):
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"content": content, **defaults, "special": True, **flags}


def assert_same_as_transformers(folder):
    description = described(folder)
    ours = Tokenizer.from_str(description["tokenizer_json"])
    theirs = AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert ours.encode(text).ids == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    named = {name: t for name, t in theirs.special_tokens_map.items() if isinstance(t, str)}
    assert description["special_tokens"] == named
    assert theirs.eos_token_id is None or theirs.eos_token_id in description["eos_token_ids"]


NEXT_ID = str(len(tokenizer_json()["model"]["vocab"]))
CONFIGS = {
    "strings": {"bos_token": "<s>", "eos_token": "</s>"},
    "objects and nulls": {
        "eos_token": {"__type": "AddedToken", "content": "<end>", "lstrip": False},
        "pad_token": None,
    },
    "add_bos_token": {"bos_token": "<s>", "add_bos_token": True},
    "a new special token": {"pad_token": "<pad>"},
    "additional special tokens": {"additional_special_tokens": ["<tool>"]},
    "a new added token": {"added_tokens_decoder": {NEXT_ID: added("<tool>", special=False)}},
    "an added token that strips": {"added_tokens_decoder": {"3": added("<end>", lstrip=True)}},
    "add_prefix_space": {"add_prefix_space": True},
    "a class of its own": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
    "a class that adds BOS": {
        "tokenizer_class": "GPTNeoXTokenizer",
        "bos_token": "<s>",
        "add_bos_token": True,
    },
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("add_bos", [False, True])
def test_tokenizer_config_changes_the_ids_as_in_transformers(tmp_path, name, add_bos):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **CONFIGS[name]}
    write_model(tmp_path, tokenizer_json=tokenizer_json(add_bos), tokenizer_config_json=config)
    assert_same_as_transformers(tmp_path)


def test_the_default_model(default_model):
    assert_same_as_transformers(default_model)


def test_special_tokens_map(tmp_path):
    write_model(tmp_path, special_tokens_map_json={"eos_token": {"content": "<end>"}})
    assert_same_as_transformers(tmp_path)
    assert described(tmp_path)["eos_token_ids"] == [3]


def test_saved_truncation_and_padding_are_off(tmp_path):
    tokenizer = Tokenizer.from_str(json.dumps(tokenizer_json()))
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=64, pad_token="<unk>")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<unk>"}
    write_model(tmp_path, tokenizer_json=tokenizer.to_str(), tokenizer_config_json=config)
    assert_same_as_transformers(tmp_path)


def test_vocabulary_and_merges_are_converted(tmp_path, default_model):
    for name in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copyfile(default_model / name, tmp_path / name)
    assert_same_as_transformers(tmp_path)


def test_a_sentencepiece_model_is_converted(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        minloglevel=2,
    )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    files = {"tokenizer.model": model.getvalue()}
    write_model(tmp_path, tokenizer_json=None, tokenizer_config_json=config, **files)
    assert_same_as_transformers(tmp_path)
    assert Tokenizer.from_str(described(tmp_path)["tokenizer_json"]).encode("tea").ids[0] == 1


def test_a_changed_or_damaged_cache_entry_is_not_used(tmp_path, empty_cache):
    for pad in ("<pad>", "<tool>"):
        write_model(tmp_path, tokenizer_config_json={"pad_token": pad})
        assert described(tmp_path)["special_tokens"]["pad_token"] == pad
    entries = list(empty_cache.rglob("*.json"))
    assert len(entries) == 2
    for entry in entries:
        entry.write_text("[{")
    assert described(tmp_path)["special_tokens"]["pad_token"] == "<tool>"


def test_plain_and_cached_tokenizers_need_neither_transformers_nor_torch(tmp_path):
    plain = write_model(tmp_path / "plain")
    cached = write_model(
        tmp_path / "cached", tokenizer_config_json={"tokenizer_class": "GPT2Tokenizer"}
    )
    described(cached)
    script = (
        "import sys; from tests.cli.folders import described; import tgi_trtllm._runtime;"
        "[described(folder) for folder in sys.argv[1:]];"
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    assert run_cli(plain, cached, command=[sys.executable, "-c", script]).stdout == "[]\n"


def test_a_tokenizers_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    marker = tmp_path / "ran"
    code = (
        "from transformers import PreTrainedTokenizerFast\n"
        f"open({str(marker)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast):\n    pass\n"
    )
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    files = {"own.py": code, "config.json": {"model_type": "own"}}
    folder = write_model(tmp_path / "model", tokenizer_config_json=config, **files)
    with pytest.raises(UserError, match="--trust-remote-code"):
        described(folder)
    assert not marker.exists()
    assert described(folder, trust_remote_code=True)["tokenizer_json"]
    assert marker.exists()


def test_a_missing_tokenizer_names_the_file_and_the_place(tmp_path):
    write_model(tmp_path, tokenizer_json=None)
    with pytest.raises(UserError, match=rf"{tmp_path}.*tokenizer\.json.*--tokenizer-name"):
        described(tmp_path)


def test_tokenizer_name_and_config_path(tmp_path):
    model = write_model(tmp_path / "model", tokenizer_json=None, tokenizer_config_json=None)
    other = write_model(tmp_path / "other", **{"chat_template.jinja": "{{ 1 }}"})
    assert described(model, tokenizer_name=str(other))["eos_token_ids"] == [2]
    override = tmp_path / "override.json"
    override.write_text(json.dumps({"eos_token": "<end>", "chat_template": "{{ 2 }}"}))
    description = described(model, tokenizer_name=str(other), tokenizer_config_path=override)
    assert description["eos_token_ids"] == [3]
    assert description["chat_templates"] == {"default": "{{ 2 }}"}

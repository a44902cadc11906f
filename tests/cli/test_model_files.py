"""Model folders as people save them."""

import json

import pytest

from tests.cli.folders import described, write_model
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.resolve import resolve_checkpoint
from tgi_trtllm._options import ModelOptions

pytestmark = pytest.mark.usefixtures("empty_cache")

NAMED = [{"name": "default", "template": "{{ 1 }}"}, {"name": "tool_use", "template": "{{ 2 }}"}]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def resolve_with_weights(folder, trust_remote_code=False):
    return resolve_checkpoint(
        ModelOptions(str(folder)), weights=True, trust_remote_code=trust_remote_code
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("tokenizer_class", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
def test_byte_order_marks_and_crlf_change_nothing(tmp_path, encoding, tokenizer_class):
    write_model(
        tmp_path,
        generation_config_json={"eos_token_id": 3, "temperature": 0.5},
        tokenizer_config_json={"tokenizer_class": tokenizer_class, "eos_token": "</s>"},
        **{"chat_template.jinja": "é\n{{ messages }}\n"},
    )
    clean = described(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert described(tmp_path) == clean


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"generation_config_json": {"eos_token_id": [7, 11, 12]}}, [7, 11, 12, 2]),
        ({"generation_config_json": {"eos_token_id": 0}}, [0, 2]),
        (
            {"generation_config_json": {"eos_token_id": None}, "config_json": {"eos_token_id": 9}},
            [9, 2],
        ),
        ({"config_json": {"text_config": {"eos_token_id": [2, 5]}}}, [2, 5]),
        ({"config_json": {"eos_token_id": -1}}, [2]),
        ({"tokenizer_config_json": {"eos_token": {"content": "<end>", "lstrip": False}}}, [3]),
        ({"tokenizer_config_json": None}, []),
    ],
)
def test_eos_ids(tmp_path, files, expected):
    assert described(write_model(tmp_path, **files))["eos_token_ids"] == expected


def test_sampling_defaults(tmp_path):
    config = {"temperature": 0.6, "top_k": 20.0, "top_p": None, "max_length": 20}
    write_model(tmp_path, generation_config_json=config)
    assert (
        json.dumps(described(tmp_path)["sampling_defaults"]) == '{"temperature": 0.6, "top_k": 20}'
    )


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {}),
        ({"tokenizer_config_json": {"chat_template": "{{ 1 }}"}}, {"default": "{{ 1 }}"}),
        ({"chat_template_json": {"chat_template": "{{ 1 }}"}}, {"default": "{{ 1 }}"}),
        (
            {"tokenizer_config_json": {"chat_template": NAMED}},
            {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"},
        ),
        (
            {
                "tokenizer_config_json": {"chat_template": "{{ 1 }}"},
                "chat_template.jinja": "{{ 3 }}",
                "additional_chat_templates/tool_use.jinja": "{{ 4 }}",
            },
            {"default": "{{ 3 }}", "tool_use": "{{ 4 }}"},
        ),
    ],
)
def test_chat_templates_are_found(tmp_path, files, expected):
    assert described(write_model(tmp_path, **files))["chat_templates"] == expected


def test_chat_template_flag_takes_a_file_a_name_or_the_text(tmp_path):
    write_model(tmp_path, tokenizer_config_json={"chat_template": NAMED}, **{"mine.j2": "{{ 5 }}"})
    choices = {str(tmp_path / "mine.j2"): "{{ 5 }}", "tool_use": "{{ 2 }}", "{{ 6 }}": "{{ 6 }}"}
    for chosen, source in choices.items():
        assert described(tmp_path, chat_template=chosen)["chat_templates"] == {"default": source}
    with pytest.raises(UserError, match=r"not a file.*default, tool_use"):
        described(tmp_path, chat_template="mine.jinja")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config_json": '{\n"a": 1,\n}'}, r"config\.json is not valid JSON.*line [23]"),
        ({"config_json": "[]"}, r"config\.json must hold a JSON object"),
        ({"config_json": b'{"a": "\xe9"}'}, r"config\.json is not UTF-8"),
        ({"config_json": None}, r"has no config\.json"),
        ({"config_json": None, "adapter_config_json": {}}, "LoRA adapter"),
        ({"config_json": None, "model.gguf": ""}, "GGUF"),
        ({"config_json": None, "step-9/config.json": {}}, "subfolder step-9"),
        ({"config_json": {"eos_token_id": "</s>"}}, 'eos_token_id = "</s>"'),
        ({"generation_config_json": {"top_p": "0.9"}}, 'top_p = "0.9"'),
        ({"generation_config_json": '{"top_k": NaN}'}, "top_k = NaN. It must be a whole number"),
        ({"generation_config_json": {"top_k": 1e30}}, "top_k = 1e.30. It must be a whole number"),
        ({"tokenizer_config_json": "{"}, r"tokenizer_config\.json is not valid JSON"),
        ({"tokenizer_config_json": {"eos_token": 2}}, "eos_token = 2"),
        ({"tokenizer_config_json": {"chat_template": [1]}}, "`chat_template` in"),
        ({"tokenizer_json": LFS_POINTER}, "git lfs pull"),
        ({"tokenizer_json": {"model": 1}}, "Cannot load the tokenizer"),
    ],
)
def test_a_damaged_folder_names_the_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        described(write_model(tmp_path, **files))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no weights.*--random-weights"),
        ({"model.safetensors": LFS_POINTER}, "git lfs pull"),
        ({"pytorch_model.bin": ""}, "pickled.*--trust-remote-code"),
        ({"model.safetensors.index.json": {}}, "weight_map"),
        (
            {"model.safetensors.index.json": {"weight_map": {"w": "model-2.safetensors"}}},
            r"lacks model-2\.safetensors",
        ),
    ],
)
def test_unusable_weights_name_the_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        resolve_with_weights(write_model(tmp_path, **files))


def test_a_gguf_file_is_refused_as_one(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").touch()
    with pytest.raises(UserError, match=r"is a GGUF file.*checkpoint that it was made from"):
        resolve_with_weights(tmp_path / "model-Q4_K_M.gguf")


def test_pickled_weights_are_allowed_when_trusted(tmp_path):
    write_model(tmp_path, **{"pytorch_model.bin": ""})
    assert resolve_with_weights(tmp_path, trust_remote_code=True).folder == tmp_path


def test_a_folder_of_the_hub_cache_stands_for_its_snapshot(default_model):
    assert resolve_with_weights(default_model.parent.parent).folder == default_model

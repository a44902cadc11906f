"""vLLM's command lines. What each flag means is taken from its 0.36 release."""

import json
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from tests.cli.folders import write_model
from tests.support.server import AMBIENT_OPTIONS
from tgi_trtllm._cli.model_flags import name_model, runtime_options
from tgi_trtllm._cli.serve import serve
from tgi_trtllm._cli.server_flags import server_options
from tgi_trtllm._cli.vllm.flags import HARMLESS_VALUES, IGNORED, OTHER_NAMES, REFUSED
from tgi_trtllm._cli.vllm.translation import TRANSLATED
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions


@pytest.fixture
def parse(monkeypatch):
    def parse(line, **variables):
        inherited = {name: v for name, v in os.environ.items() if name not in AMBIENT_OPTIONS}
        monkeypatch.setattr(os, "environ", inherited | variables)
        values = serve.make_context("serve", shlex.split(line)).params
        notes = values["vllm"].notes()
        name_model(values["model"], values)
        parsed = vars(runtime_options(values)) | vars(server_options(values))
        return SimpleNamespace(**parsed, notes=notes)

    return parse


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-tp 4", {"num_shard": 4}),
        ("--tensor_parallel_size=2", {"num_shard": 2}),
        ("--tensor-parallel 8", {"num_shard": 8}),
        ("--max-model-len 32k", {"max_total_tokens": 32_000}),
        ("--max_model_len 32K", {"max_total_tokens": 32_768}),
        ("--max-model-len 25.6k", {"max_total_tokens": 25_600}),
        ("--max-model-len 1M", {"max_total_tokens": 1_048_576}),
        ("--max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--max-num-seqs 8", {"max_batch_size": 8}),
        ("--max-num-batched-tokens 8K", {"max_batch_prefill_tokens": 8192}),
        ("--gpu-memory-utilization 0.85", {"cuda_memory_fraction": 0.85}),
        ("--enforce-eager", {"cuda_graphs": False}),
        ("--enforce-eager --no-enforce-eager", {}),
        ("--enable-prefix-caching", {}),
        ("--no-enable-prefix-caching", {"prefix_caching": False}),
        ("--disable-prefix-caching", {"prefix_caching": False}),
        ("-q fp8 --dtype float", {"quantize": "fp8", "dtype": "float32"}),
        ("--quantization modelopt", {}),
        ("--load-format dummy", {"random_weights": True}),
        ("""-sc '{"method": "ngram", "num_speculative_tokens": 4}'""", {"speculate": 4}),
        ("-sc.method ngram --speculative_config.num_speculative_tokens=2", {"speculate": 2}),
        ("--spec-method ngram --spec-tokens 5", {"speculate": 5}),
        ("--spec-method qwen3_next_mtp --spec-tokens 2", {"speculate": 2}),
        ("""--speculative-config '{"method": "dflash", "num_speculative_tokens": 1}'""", {}),
        ("--kv-offloading-size 1.5", {"host_cache_gib": 1.5}),
        ("--enable-lora --max-loras 2", {"enable_lora": True, "max_loras": 2}),
        ("--max-loras 2 --max-lora-rank 8", {}),
        (
            """--lora-modules a=b '{"name": "c", "path": "d", "base_model_name": "e"}'""",
            {"enable_lora": True, "lora_adapters": "a=b,c=d"},
        ),
        ("-O3 -cc.pass_config.fuse_rope True -dp 1 --runner generate --no-enable-lora", {}),
    ],
)
def test_flags_with_a_meaning_here(parse, flags, expected):
    for line in (f"a/b {flags}", f"{flags} a/b", f"{flags} --model a/b"):
        parsed = parse(line)
        assert parsed.model.model_id == "a/b"
        assert parsed.backend_options == BackendOptions(**expected)


def test_an_eagle3_draft(parse):
    config = {"model": "c/EAGLE3-d", "num_speculative_tokens": 3, "draft_tensor_parallel_size": 1}
    parsed = parse(f"a/b --speculative-config '{json.dumps(config)}'")
    assert (parsed.model.draft_model_id, parsed.backend_options.speculate) == ("c/EAGLE3-d", 3)


@pytest.mark.parametrize(("given", "limit"), [("64", 64), ("-1", 0)])
def test_the_limit_on_tokenizing(parse, given, limit):
    parsed = parse(f"a/b --max-tokenize-tokens {given}")
    assert parsed.router["limits"]["max_tokenize_tokens"] == limit


def test_the_servers_flags(parse):
    parsed = parse(
        """a/b --allowed-origins '["https://a.example", "https://b.example"]' --max-logprobs 5
        --otlp-traces-endpoint grpc://localhost:4317 --download-dir /data --hf-token t
        --tokenizer c/d --default-chat-template-kwargs.enable_thinking false --seed 0"""
    )
    assert parsed.server["cors_allow_origin"] == ["https://a.example", "https://b.example"]
    assert parsed.server["otlp_endpoint"] == "http://localhost:4317"
    assert parsed.router["limits"]["max_top_n_tokens"] == 5
    assert parsed.router["chat_template_kwargs"] == {"enable_thinking": False}
    assert (parsed.router["seed"], parsed.model.tokenizer_name) == (0, "c/d")
    assert (os.environ["HF_HUB_CACHE"], os.environ["HF_TOKEN"]) == ("/data", "t")


@pytest.mark.parametrize(
    ("line", "variables", "names"),
    [
        ("a/b --served-model-name x y", {}, ["x", "y"]),
        ("--served-model-name x a/b --model a/b", {}, ["x", "a/b"]),
        ("--served-model-name x a/b", {}, ["x"]),
        ("--api-key k a/b --served-model-name x", {}, ["x"]),
        ("--served-model-name x y --api-key k a/b", {"MODEL_ID": "a/b"}, ["x", "y"]),
    ],
)
def test_a_list_of_names_does_not_swallow_the_model(parse, line, variables, names):
    parsed = parse(line, **variables)
    assert parsed.model.model_id == "a/b"
    aliases = parsed.router.get("served_model_aliases", [])
    assert [parsed.router["served_model_name"], *aliases] == names


def test_a_value_is_never_taken_for_a_flag(parse):
    parsed = parse("a/b --api-key --max_model_len --chat-template -tp")
    assert (parsed.server["api_key"], parsed.model.chat_template) == ("--max_model_len", "-tp")


def test_a_negative_switch_wins_over_its_variable(parse):
    parsed = parse("a/b --no-trust-remote-code", TRUST_REMOTE_CODE="true")
    assert not parsed.backend_options.trust_remote_code


def test_unneeded_flags_share_a_line_that_has_no_values(parse):
    flags = "--enable-auto-tool-choice --tool-call-parser hermes --disable-log-requests"
    notes = parse(f"a/b {flags}").notes
    assert [note.partition(":")[0] for note in notes] == [
        "Ignoring --enable-auto-tool-choice, --tool-call-parser",
        "Ignoring --disable-log-requests",
    ]
    assert "hermes" not in notes[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "-dp 2 --ssl-keyfile k",
            "(?s)--data-parallel-size .*load balancer.*--ssl-keyfile .*proxy",
        ),
        ("--hf-overrides.rope_theta 5", "--hf-overrides .*config.json"),
        ("--default-mm-loras {}", "--default-mm-loras .*`model`"),
        ("--lora-modules a=b,c", "--lora-modules .*comma"),
        ("--lora-modules a=b a=c", "names a twice"),
        ("--enable-lora --allow-runtime-lora-updating", "needs --api-key"),
        ("--api-key k --allow-runtime-lora-updating", "needs --enable-lora"),
        ("--runner pooling", "--runner .*text generation"),
        ("--logprobs-mode processed_logprobs", "--logprobs-mode"),
        ("--api-key one two", r"--api-key with several keys (?!.*two)"),
        ("--tokenizer-revision v2", "--tokenizer-revision .*--revision"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("--speculative-config ngram", "--speculative-config is not valid JSON"),
        ("-sc.method ngram", "needs `num_speculative_tokens`"),
        ("--override-generation-config.max_new_tokens 9", "cannot set `max_new_tokens`"),
        ("--default-chat-template-kwargs []", "must be a JSON object"),
        ("--generation-config /absent", "Cannot read /absent/generation_config.json"),
        ("--max-model-len 1.5K", "1.5K"),
        ("--max-model-len", "requires an argument"),
        ("--enforce-eager=false", "does not take a value"),
        ("--tool-call-parsr x", "No such option"),
    ],
)
def test_refusals_say_what_to_use(parse, flags, message):
    with pytest.raises((UserError, click.UsageError), match=message):
        parse(f"a/b {flags}")


def test_a_config_file_lies_between_the_command_line_and_the_variables(parse, tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(
        "model: c/d\nport: 8000\nmax-model-len: 8k\nmax_num_seqs: 4\nenforce-eager: true\n"
        "enable-prefix-caching: false\ntrust-remote-code: false\nserved-model-name: [x, y]\n"
        "speculative-config:\n  method: ngram\n  num_speculative_tokens: 2\nrevision:\n"
    )
    parsed = parse(f"--max-batch-size 9 --config {file}", PORT="1", TRUST_REMOTE_CODE="true")
    assert (parsed.model.model_id, parsed.server["port"]) == ("c/d", 8000)
    assert parsed.router["served_model_aliases"] == ["y"]
    assert parsed.backend_options == BackendOptions(
        max_total_tokens=8000,
        max_batch_size=9,
        cuda_graphs=False,
        prefix_caching=False,
        speculate=2,
    )
    assert parse(f"a/b --config={file}").model.model_id == "a/b"
    for text, message in [("prot: 1", "`prot`"), ("- a", "must map"), ("enforce-eager: 2", "true")]:
        file.write_text(text)
        with pytest.raises(UserError, match=message):
            parse(f"a/b --config {file}")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"top_k": 20, "top_p": 0.8}),
        ("--generation-config vllm", {}),
        ("--override-generation-config.top_p 0.5", {"top_k": 20, "top_p": 0.5}),
        ("--generation-config FOLDER", {"min_p": 0.1}),
    ],
)
def test_sampling_defaults_change_and_the_eos_ids_stay(parse, tmp_path, flags, expected):
    (tmp_path / "generation_config.json").write_text('{"min_p": 0.1, "eos_token_id": 9}')
    own = {"top_k": 20, "top_p": 0.8, "eos_token_id": 2}
    model = Model("a/b", "checkpoint", tmp_path, {}, tmp_path, own)
    defaults = parse(f"a/b {flags}".replace("FOLDER", str(tmp_path))).sampling_defaults
    changed = defaults.apply(model).generation_config
    assert {name: v for name, v in changed.items() if v} == expected | {"eos_token_id": 2}


def test_each_name_has_one_meaning_and_the_page_has_every_refusal():
    own = {name for option in serve.params for name in option.opts}
    assert not (own | TRANSLATED.keys()) & (IGNORED.keys() | REFUSED.keys())
    assert not IGNORED.keys() & REFUSED.keys()
    assert HARMLESS_VALUES.keys() <= REFUSED.keys()
    assert set(OTHER_NAMES.values()) <= own.union(TRANSLATED, IGNORED, REFUSED)
    page = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text()
    assert REFUSED.keys() | TRANSLATED.keys() <= set(re.findall(r"--[a-z-]+", page))


def test_a_vllm_command_line_works_unchanged(tmp_path, start_server):
    flags = (
        "--served-model-name one two --max_model_len 2K -tp 1 --enable-auto-tool-choice "
        "--tool-call-parser hermes --generation-config vllm --seed 1 --host 127.0.0.1"
    )
    variables = {"BACKEND": "synthetic", "MODEL_ID": write_model(tmp_path)}
    server = start_server(tmp_path, *flags.split(), env=variables)
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("one", 2048), ("two", 2048)]
    assert server.http.get("/v1/models/two").json() == cards[1]
    assert server.log.count("Ignoring") == 1

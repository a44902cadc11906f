"""From flags and variables to options."""

import os
import re
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from tests.support.server import AMBIENT_OPTIONS
from tgi_trtllm._backends import select
from tgi_trtllm._cli.app import app
from tgi_trtllm._cli.command import command, options
from tgi_trtllm._cli.model_flags import MODEL_FLAGS, runtime_options
from tgi_trtllm._cli.server_flags import SERVER_FLAGS, server_options
from tgi_trtllm._cli.tgi_flags import TGI_FLAGS as UNSUPPORTED_FLAGS
from tgi_trtllm._cli.tgi_flags import tgi_notes
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import BackendOptions, ModelOptions, RuntimeOptions
from tools.generate_options import generated_files

DOCS = Path(__file__).parents[2] / "docs"
# Every flag of TGI 3.3's launcher and of its TensorRT-LLM backend.
TGI_FLAGS = """
    model-id revision validation-workers sharded num-shard quantize speculate dtype kv-cache-dtype
    trust-remote-code max-concurrent-requests max-best-of max-stop-sequences max-top-n-tokens
    max-input-tokens max-input-length max-total-tokens waiting-served-ratio max-waiting-tokens
    max-batch-prefill-tokens max-batch-total-tokens max-batch-size cuda-graphs hostname port
    prometheus-port shard-uds-path master-addr master-port huggingface-hub-cache rope-scaling
    weights-cache-override disable-custom-kernels cuda-memory-fraction rope-factor json-output
    otlp-endpoint otlp-service-name cors-allow-origin api-key watermark-gamma watermark-delta ngrok
    ngrok-authtoken ngrok-edge tokenizer-config-path disable-grammar-support env lora-adapters
    max-client-batch-size usage-stats payload-limit enable-prefill-logprobs tokenizer-name
    graceful-termination-timeout executor-worker auth-token max-image-fetch-size
"""


@pytest.fixture
def parse(monkeypatch):
    def parse(line="", **variables):
        inherited = {name: v for name, v in os.environ.items() if name not in AMBIENT_OPTIONS}
        monkeypatch.setattr(os, "environ", inherited | {"HF_MODEL_ID": "a/b"} | variables)

        @command()
        @options((MODEL_FLAGS | SERVER_FLAGS | UNSUPPORTED_FLAGS).values())
        def probe(**values):
            parsed = vars(runtime_options(values)) | vars(server_options(values))
            return SimpleNamespace(**parsed, notes=tgi_notes(values))

        return probe(line.split() if isinstance(line, str) else line, standalone_mode=False)

    return parse


def flags_of(command):
    parameters = app.commands[command].params
    return {name: p for p in parameters for name in p.opts if name.startswith("--")}


def test_every_tgi_flag_and_variable_is_known():
    flags = flags_of("serve")
    for name in TGI_FLAGS.split():
        variables = flags[f"--{name}"].envvar
        assert name in ("env", "hostname") or name.upper().replace("-", "_") in variables


def test_every_option_has_a_flag():
    names = {field.name for field in (*fields(BackendOptions), *fields(ModelOptions))}
    assert names - {flag.name for flag in flags_of("serve").values()} == {
        "draft_model",
        "lora_targets",
    }


@pytest.mark.parametrize("command", ["serve", "bench", "build-engine"])
def test_every_flag_is_documented(command):
    pages = ["tensorrt-llm.md"] if command == "build-engine" else ["options.md", "from-tgi.md"]
    text = "".join((DOCS / page).read_text() for page in pages)
    assert set(flags_of(command)) - set(re.findall(r"--[a-z-]+", text)) == set()


def test_what_is_generated_from_the_flags_is_current():
    stale = [path.name for path, text in generated_files().items() if path.read_text() != text]
    assert not stale, "Run `make options`."


def test_the_servers_defaults_are_those_of_release_0_1_0():
    defaults = {name: flag.default for name, flag in SERVER_FLAGS.items()}
    released = {
        "hostname": "127.0.0.1",
        "port": 3000,
        "payload_limit": 16_777_216,
        "max_best_of": 128,
        "max_client_batch_size": 1024,
        "max_stop_sequences": 256,
        "max_top_n_tokens": 20,
        "validation_workers": 2,
        "graceful_termination_timeout": 90,
        "client_timeout": 75,
        "watchdog_timeout": 60,
    }
    assert {name: defaults[name] for name in released} == released


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_model_len": 8}, "`max_model_len` is not an option.*Use `max_total_tokens`"),
        ({"max_batch_sise": 8}, "Use `max_batch_size`"),
        ({"model_id": "c/d"}, "`model_id` is not an option"),
        ({"draft_model": "c/d"}, "Use `draft_model_id`"),
        ({"max_batch_size": 1.5}, "--max-batch-size must be a whole number from 1"),
        (
            {"cuda_memory_fraction": "0.5"},
            "--cuda-memory-fraction must be more than 0 and at most 1",
        ),
        ({"dtype": ["float16"]}, "--dtype must be a string"),
        ({"llmapi_options": {"a": 1}}, "--llmapi-options must be a path"),
    ],
)
def test_a_bad_keyword_is_refused_by_name(keywords, message):
    with pytest.raises(UserError, match=message):
        RuntimeOptions.of("a/b", **keywords)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("false", False), ("0", False), ("No", False), (0, False), ("true", True), (1, True)],
)
def test_a_keyword_from_a_text_file_does_not_trust_code_by_being_a_string(value, expected):
    options = RuntimeOptions.of("a/b", trust_remote_code=value).backend_options
    assert options.trust_remote_code is expected


def test_a_misspelt_switch_is_refused(parse):
    with pytest.raises(UserError, match="--trust-remote-code must be true or false"):
        RuntimeOptions.of("a/b", trust_remote_code="flase")
    with pytest.raises(click.BadParameter, match="flase"):
        parse(TRUST_REMOTE_CODE="flase")


@pytest.mark.parametrize("variable", ["API_KEY", "AUTH_TOKEN", "VLLM_API_KEY"])
def test_each_variable_sets_the_key(parse, variable):
    assert parse(**{variable: "k"}).server["api_key"] == "k"


@pytest.mark.parametrize("variable", ["API_KEY", "AUTH_TOKEN", "VLLM_API_KEY"])
def test_an_empty_key_does_not_mean_no_key(parse, variable):
    with pytest.raises(UserError, match=f"{variable} is set, but empty"):
        parse(**{variable: ""})
    assert parse("--api-key k", **{variable: ""}).server["api_key"] == "k"


def test_an_empty_variable_does_not_hide_another_that_holds_the_key(parse):
    assert parse(API_KEY="", AUTH_TOKEN="k").server["api_key"] == "k"


@pytest.mark.parametrize("variable", ["TRUST_REMOTE_CODE", "HF_MODEL_TRUST_REMOTE_CODE"])
def test_only_a_plain_yes_trusts_a_models_code(parse, variable):
    for text in ("", "0", "false", "False", "no", "off"):
        assert not parse(**{variable: text}).backend_options.trust_remote_code, text
    for text in ("flase", "none", "2"):
        with pytest.raises(click.BadParameter):
            parse(**{variable: text})


@pytest.mark.parametrize(
    "name", [name for name, f in SERVER_FLAGS.items() if f.type in (int, float) and f.variables]
)
def test_a_limit_is_not_lifted_by_an_empty_or_malformed_value(parse, name):
    assert vars(parse(**{name.upper(): ""})) == vars(parse())
    for text in ("-1", "1O", "10MB", "nan", "inf", "none"):
        with pytest.raises((UserError, click.BadParameter)):
            parse(**{name.upper(): text})


def test_an_empty_origin_or_address_opens_nothing(parse):
    for parsed in (
        parse(CORS_ALLOW_ORIGIN="", HOSTNAME="", TGI_TRTLLM_DEFAULT_HOSTNAME=""),
        parse(["--cors-allow-origin", " , ", "--hostname", ""]),
    ):
        assert (parsed.server["cors_allow_origin"], parsed.server["hostname"]) == ([], "127.0.0.1")


def test_opentelemetrys_variable_names_the_service(parse):
    assert parse(OTEL_SERVICE_NAME="a").server["otlp_service_name"] == "a"
    assert parse(OTEL_SERVICE_NAME="a", OTLP_SERVICE_NAME="b").server["otlp_service_name"] == "b"


def test_no_flags_mean_the_defaults(parse):
    parsed = parse()
    assert (parsed.model, parsed.backend) == (ModelOptions("a/b"), "auto")
    assert (parsed.backend_options, parsed.notes) == (BackendOptions(), [])


@pytest.mark.parametrize(
    ("line", "variables", "expected"),
    [
        ("--max-input-tokens 5", {"MAX_INPUT_TOKENS": "9"}, {"max_input_tokens": 5}),
        ("", {"MAX_INPUT_LENGTH": "9", "QUANTIZE": ""}, {"max_input_tokens": 9}),
        ("", {"SM_NUM_GPUS": "2", "SHARDED": "true"}, {"num_shard": 2}),
        ("", {"PREFIX_CACHING": "0"}, {"prefix_caching": False}),
        ("", {"HF_MODEL_TRUST_REMOTE_CODE": "true"}, {"trust_remote_code": True}),
        ("", {"TRUST_REMOTE_CODE": "false"}, {}),
        ("--cuda-graphs 0", {}, {"cuda_graphs": False}),
        ("--kv-cache-dtype fp8_e4m3fn --dtype auto", {}, {"kv_cache_dtype": "fp8"}),
    ],
)
def test_backend_options(parse, line, variables, expected):
    assert parse(line, **variables).backend_options == BackendOptions(**expected)


@pytest.mark.parametrize(
    ("line", "variables", "hostname"),
    [
        ("", {}, "127.0.0.1"),
        ("", {"HOSTNAME": "123456789012"}, "127.0.0.1"),
        ("", {"HOSTNAME": "0.0.0.0"}, "0.0.0.0"),
        ("", {"HOSTNAME": "localhost", "TGI_TRTLLM_DEFAULT_HOSTNAME": "0.0.0.0"}, "0.0.0.0"),
        ("--hostname ::1", {"HOSTNAME": "0.0.0.0"}, "::1"),
    ],
)
def test_hostname(parse, line, variables, hostname):
    assert parse(line, **variables).server["hostname"] == hostname


def test_a_kubernetes_service_named_prometheus_opens_no_port(parse):
    assert "prometheus_port" not in parse(PROMETHEUS_PORT="tcp://10.0.0.7:9090").server
    assert parse(PROMETHEUS_PORT="9000").server["prometheus_port"] == 9000


def test_origins_may_be_repeated_or_listed(parse):
    parsed = parse("--cors-allow-origin https://a.example,https://b.example --cors-allow-origin *")
    assert parsed.server["cors_allow_origin"] == ["https://a.example", "https://b.example", "*"]


def test_the_hubs_cache_and_older_token_names_reach_the_library(parse):
    parse("--huggingface-hub-cache /data", HF_API_TOKEN="t", HF_TOKEN="")
    assert (os.environ["HF_HUB_CACHE"], os.environ["HF_TOKEN"]) == ("/data", "t")


@pytest.mark.parametrize(
    "line",
    [
        "--backend trt",
        "--dtype int8",
        "--max-batch-size 0",
        "--max-total-tokens 99999999999",
        "--max-total-tokens 10 --max-input-tokens 10",
        "--cuda-memory-fraction nan",
        "--cuda-graphs many",
        "--sharded false --num-shard 2",
        "--draft-model-id c/d",
        "--speculate -1",
        "--max-concurrent-requests 0",
        "--client-timeout inf",
        "--prometheus-port 65536",
        "--rope-scaling linear",
    ],
)
def test_a_bad_value_is_refused_by_name(parse, line):
    with pytest.raises(UserError, match=line.split()[0]):
        parse(line)


@pytest.mark.parametrize(
    ("kind", "library", "gpus", "device", "expected"),
    [
        ("engine", None, 0, None, "executor"),
        ("checkpoint", "1.3.0", 1, "cuda", "embedded"),
        ("checkpoint", "1.3.0", 0, None, "embedded"),
        ("checkpoint", None, 1, None, "embedded"),
    ],
)
def test_what_auto_picks(monkeypatch, kind, library, gpus, device, expected):
    monkeypatch.setattr(select, "installed_version", lambda: library)
    monkeypatch.setattr(select, "visible_gpus", lambda: ["a GPU"] * gpus)
    is_engine = kind == "engine"
    asked = RuntimeOptions(ModelOptions("m"), "auto", BackendOptions(device=device))
    choice = select.choose_backend(asked, is_engine=is_engine, read_model=None)
    assert choice.backend.name == expected
    assert choice.backend in select.possible_backends("auto", is_engine=is_engine)


def test_an_engine_never_falls_back():
    asked = RuntimeOptions(ModelOptions("m"), "embedded", BackendOptions())
    choice = select.choose_backend(asked, is_engine=True, read_model=None)
    with pytest.raises(UserError, match="needs a checkpoint"):
        select.check_model_kind(choice.backend, SimpleNamespace(id="m", kind="engine"))

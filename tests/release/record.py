"""Has a release write the files that these tests hold later code to.

    PYTHONPATH=RELEASE/python:RELEASE/python/client python -m tests.release.record

`0.1.0/` came from commit ad74fd8. Never record it again from later code.
"""

import json
import resource
import shutil
import tempfile
import textwrap
from pathlib import Path

from tests.release import stored, surface
from tests.release.stored import RELEASED
from tests.support.server import Server, run_cli


def write_json(name, content, depth=1):
    (RELEASED / name).write_text(one_entry_a_line(content, depth) + "\n")


def one_entry_a_line(value, depth):
    if not depth:
        return json.dumps(value)
    lines = (f"{json.dumps(key)}: {one_entry_a_line(v, depth - 1)}" for key, v in value.items())
    return "{\n" + textwrap.indent(",\n".join(lines), " ") + "\n}"


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def run_until_the_disk_fills(arguments, env, size):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    env = env | {"PYTHONDONTWRITEBYTECODE": 1}
    assert run_cli(*arguments, env=env, preexec_fn=limit).returncode != 0


def record_model():
    from tokenizers import Tokenizer, decoders, models

    from tests.embedded.checkpoints import save_random

    folder = RELEASED / "model"
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 28}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    save_random(folder, "llama", **shape, **heads, bos_token_id=None, eos_token_id=27)
    letters = {letter: id for id, letter in enumerate("abcdefghijklmnopqrstuvwxyz ")}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<end>"])
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    template = "{% for m in messages %}{{ m.role }} {{ m.content }}<end>{% endfor %}"
    write_json("model/tokenizer_config.json", {"eos_token": "<end>", "chat_template": template})


def record_surface():
    objects = surface.python_objects()
    write_json("python.json", {name: surface.describe(value) for name, value in objects.items()})
    write_json("commands.json", surface.commands(), depth=2)
    with Server("--backend", "synthetic") as server:
        write_json(
            "routes.json", {route: surface.answer(server, route) for route in surface.ROUTES}
        )
        write_json("requests.json", surface.request_fields(server))
        write_json("metrics.json", surface.metrics(server))
        run_cli("bench", server.url, *stored.BENCH, "--json", RELEASED / "bench.json")


def record_batches(env):
    folder, words = RELEASED / "batch", ["one", "", "three", "four", "five", "six"]
    rows = [{"prompt": word, "sampling_params": {"ignore_eos": True}} for word in words]
    write_rows(folder / "columns.jsonl", rows)
    route = {"method": "POST", "url": "/v1/completions"}
    rows = [{"custom_id": f"row {word}", **route, "body": {"prompt": word}} for word in words]
    write_rows(folder / "openai.jsonl", rows)
    for layout, size in {"columns": 1200, "openai": 1900}.items():
        arguments = (*stored.BATCHES[layout], *stored.batch_files(folder, layout))
        run_until_the_disk_fills(arguments, env, size)


def record_capture(env, scratch):
    folder = RELEASED / "capture"
    write_rows(folder / "rows.jsonl", [{"prompt": "ab " * count} for count in (1, 2, 6, 7)])
    run_until_the_disk_fills((*stored.CAPTURE, *stored.capture_files(folder)), env, 2500)
    finished = shutil.copytree(folder, scratch / "capture")
    run_cli(*stored.CAPTURE, *stored.capture_files(finished), env=env)
    shutil.copytree(finished / "output/hidden_states", folder / "all_hidden_states")
    result = json.loads((finished / "output/result.json").read_bytes())
    write_json("capture/result.json", result | {"output": ""})


def record_engine(env):
    run_cli(*stored.SERVE_ENGINE, env=env)
    # The stand-in's rank file holds only the checkpoint's path.
    kept = shutil.ignore_patterns("*.engine")
    shutil.copytree(Path(env["TGI_TRTLLM_CACHE"]), RELEASED / "cache", ignore=kept)


if __name__ == "__main__":
    RELEASED.mkdir()
    record_model()
    record_surface()
    with tempfile.TemporaryDirectory() as scratch:
        variables = stored.engine_machine(Path(scratch))
        record_batches(variables)
        record_capture(variables, Path(scratch))
        record_engine(variables)

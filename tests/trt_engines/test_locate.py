"""Engines in folders, in Hub repositories and on S3."""

import json
import logging
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import boto3
import pytest
from botocore.awsrequest import AWSResponse

from tests.support.server import run_cli
from tests.trt_engines.folders import write_engine
from tgi_trtllm._errors import UserError
from tgi_trtllm._trt_engines.locate import find_engine, find_tokenizer
from tgi_trtllm._trt_engines.manifest import MANIFEST_FILE

pytestmark = pytest.mark.usefixtures("use_gpus")
COMMIT = "c0ffee" * 6 + "c0ff"


@pytest.mark.parametrize(
    ("given", "engine", "tokenizer"),
    [
        (".", ".", "."),
        (".", ".", "tokenizer"),
        (".", "model_weights", "model_tokenizer"),
        ("model_weights", "model_weights", "model_tokenizer"),
        (".", "h100/engines", "h100/engines"),
    ],
)
def test_each_layout(tmp_path, checkpoint, write_tokenizer, given, engine, tokenizer):
    root = tmp_path / "root"
    write_engine(root / engine, checkpoint)
    write_tokenizer(root / tokenizer)
    found = find_engine(str(root / given))
    assert found.folder == root / engine
    assert find_tokenizer(found.folder) == root / tokenizer


def test_a_missing_tokenizer_says_where_it_was_sought(tmp_path, checkpoint):
    with pytest.raises(UserError, match=r"model_weights/tokenizer or .*model_tokenizer.*-name"):
        find_tokenizer(write_engine(tmp_path / "model_weights", checkpoint))


def test_a_checkpoint_is_no_engine_even_with_one_inside(checkpoint):
    write_engine(checkpoint / "engine", checkpoint)
    assert find_engine(str(checkpoint)) is None


def test_an_archive_is_refused_with_the_command_to_unpack_it(tmp_path):
    (tmp_path / "m.tar").write_text("archive")
    for name in (tmp_path / "m.tar", tmp_path, "s3://bucket/m.tar"):
        with pytest.raises(UserError, match=r"tar -xf m\.tar"):
            find_engine(str(name))


def test_of_several_engines_the_one_for_this_gpu_is_taken(built, use_gpus):
    other = shutil.copytree(built, built.with_name("a100"))
    manifest = json.loads((other / MANIFEST_FILE).read_text())
    manifest["gpu"] = {"name": "A100", "architecture": "8.0"}
    (other / MANIFEST_FILE).write_text(json.dumps(manifest))
    assert find_engine(str(built.parent)).folder == built
    use_gpus("8.0")
    assert find_engine(str(built.parent)).folder == other
    use_gpus("8.9")
    with pytest.raises(UserError, match=r"(?s)none can run here.*a100: .*m: .*H100"):
        find_engine(str(built.parent))


@pytest.fixture
def hub(tmp_path):
    """A Hub on loopback, whose every repository holds the files in `.folder`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths = [path for path in server.folder.rglob("*") if path.is_file()]
            files = {path.relative_to(server.folder).as_posix(): path for path in paths}
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            if name:
                body = files[name].read_bytes()
            elif "/tree/" in self.path:
                tree = [(name, path.stat().st_size) for name, path in files.items()]
                entries = [{"type": "file", "path": n, "size": s, "oid": "0"} for n, s in tree]
                body = json.dumps(entries).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{abs(hash(body)):x}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return name, body

        def do_GET(self):
            name, body = self.do_HEAD()
            server.downloads += [name] if name else []
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.downloads = tmp_path / "repository", []
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_CACHE": tmp_path / "hf/hub",
            "HF_HUB_OFFLINE": 0,
        }
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_repository_is_fetched_once(hub, checkpoint, write_tokenizer, library):
    write_engine(hub.folder / "model_weights", checkpoint)
    write_engine(hub.folder / "old", checkpoint, version="0.17.0")
    write_tokenizer(hub.folder / "model_tokenizer")
    for _ in range(2):
        result = run_cli("inspect", "team/engines", env=hub.environment)
        assert result.returncode == 0, result.stdout + result.stderr
    assert f"{COMMIT}/model_tokenizer" in result.stdout
    assert hub.downloads.count("model_weights/rank0.engine") == 1
    assert "old/rank0.engine" not in hub.downloads


@pytest.fixture
def s3(tmp_path, monkeypatch):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_CONFIG_FILE": str(tmp_path / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
        "TGI_TRTLLM_CACHE": str(tmp_path / "cache"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    client = boto3.client("s3")
    client.create_bucket(Bucket="models")

    def upload(folder, prefix):
        for path in folder.rglob("*.*"):
            key = f"{prefix}/{path.relative_to(folder)}"
            client.put_object(Bucket="models", Key=key, Body=path.read_bytes())

    server.client, server.upload = client, upload
    yield server
    server.stop()


def test_an_s3_prefix_is_fetched_once_for_each_upload(
    s3, tmp_path, checkpoint, write_tokenizer, caplog
):
    root = tmp_path / "root"
    engine = write_engine(root / "model_weights", checkpoint)
    write_tokenizer(root / "model_tokenizer")
    s3.upload(root, "llama")
    s3.upload(root, "llama-70b")
    s3.client.put_object(Bucket="models", Key="llama/model_weights/", Body=b"")
    caplog.set_level(logging.INFO, "tgi_trtllm")

    first = find_engine("s3://models/llama").folder
    assert (first / "rank0.engine").read_text() == str(checkpoint)
    assert find_tokenizer(first).name == "model_tokenizer"
    assert find_engine("s3://models/llama/").folder == first
    assert caplog.text.count("Downloading s3://models/llama/model_weights/rank0.engine") == 1

    (engine / "rank0.engine").write_text("rebuilt")
    s3.upload(root, "llama")
    second = find_engine("s3://models/llama").folder
    assert (second / "rank0.engine").read_text() == "rebuilt"
    assert (first / "rank0.engine").read_text() == str(checkpoint)

    s3.stop()
    assert find_engine("s3://models/llama").folder == second
    with pytest.raises(UserError, match=r"Cannot fetch s3://models/llama-70b.*AWS_ENDPOINT_URL"):
        find_engine("s3://models/llama-70b")


def fail_on_s3(operation, status, code, times=1000):
    """Answers in the server's place, for every client that is made from now on."""
    body = f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()
    raw = SimpleNamespace(stream=lambda: [body])
    answers = (AWSResponse("", status, {}, raw) for _ in range(times))
    boto3.DEFAULT_SESSION.events.register(
        f"before-send.s3.{operation}", lambda **_: next(answers, None)
    )


@pytest.fixture
def uploaded(s3, tmp_path, checkpoint, write_tokenizer):
    engine = write_engine(tmp_path / "root", checkpoint)
    write_tokenizer(engine)
    s3.upload(engine, "llama")
    return engine


def test_an_unrelated_object_does_not_fetch_the_engine_again(s3, uploaded, caplog):
    first = find_engine("s3://models/llama").folder
    caplog.set_level(logging.INFO, "tgi_trtllm")
    for key in ("llama/notes.txt", "llama/logs/run.txt"):
        s3.client.put_object(Bucket="models", Key=key, Body=b"new")
        assert find_engine("s3://models/llama").folder == first
    assert "Downloading" not in caplog.text

    s3.client.put_object(Bucket="models", Key="llama/generation_config.json", Body=b'{"a": 1}')
    second = find_engine("s3://models/llama").folder
    assert (second / "generation_config.json").read_text() == '{"a": 1}'
    s3.client.delete_object(Bucket="models", Key="llama/generation_config.json")
    assert not (find_engine("s3://models/llama").folder / "generation_config.json").exists()


@pytest.mark.parametrize("operation", ["ListObjectsV2", "GetObject"])
@pytest.mark.parametrize(("status", "code"), [(503, "SlowDown"), (403, "AccessDenied")])
def test_the_last_whole_copy_is_used_when_s3_fails(s3, uploaded, caplog, operation, status, code):
    first = find_engine("s3://models/llama").folder
    s3.client.put_object(Bucket="models", Key="llama/rank0.engine", Body=b"rebuilt")
    s3.upload(uploaded, "uncached")
    fail_on_s3(operation, status, code)
    assert find_engine("s3://models/llama").folder == first
    assert "Using the cached copy of s3://models/llama" in caplog.text
    assert code in caplog.text
    with pytest.raises(UserError, match=f"Cannot fetch s3://models/uncached.*{code}"):
        find_engine("s3://models/uncached")


def test_an_upload_that_is_fetched_in_part_does_not_replace_the_whole_copy(s3, uploaded):
    first = find_engine("s3://models/llama").folder
    config = json.loads((uploaded / "config.json").read_text()) | {"version": "0.17.0"}
    s3.client.put_object(Bucket="models", Key="llama/config.json", Body=json.dumps(config))
    with pytest.raises(UserError, match=r"0\.17\.0"):
        find_engine("s3://models/llama")
    fail_on_s3("ListObjectsV2", 503, "SlowDown")
    assert find_engine("s3://models/llama").folder == first


@pytest.mark.parametrize("operation", ["ListObjectsV2", "GetObject"])
def test_a_passing_fault_of_s3_is_retried(uploaded, monkeypatch, operation):
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    fail_on_s3(operation, 503, "SlowDown", times=1)
    fetched = find_engine("s3://models/llama").folder / "rank0.engine"
    assert fetched.read_bytes() == (uploaded / "rank0.engine").read_bytes()


def test_s3_mistakes_are_named(s3, tmp_path, checkpoint):
    s3.upload(write_engine(tmp_path / "old", checkpoint, version="0.17.0"), "old")
    s3.upload(checkpoint, "checkpoint")
    for url, words in (
        ("s3://absent/m", "NoSuchBucket"),
        ("s3://", "Cannot fetch"),
        ("s3://models/absent", "There is nothing under"),
        ("s3://models/checkpoint", "holds no engine"),
        ("s3://models/old", r"(?s)TensorRT-LLM 0\.17\.0.*--output /engines/old"),
    ):
        with pytest.raises(UserError, match=words):
            find_engine(url)
    assert not list((tmp_path / "cache").rglob("*.engine"))

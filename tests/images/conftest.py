import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.embedded.vision import IMAGE
from tests.images.checkpoints import picture, save_processor, saved
from tests.support.server import Server


@pytest.fixture(scope="session")
def qwen_folder(tmp_path_factory):
    """With no weights."""
    folder = tmp_path_factory.mktemp("qwen")
    config = {"model_type": "qwen3_vl", "vision_config": {}, "image_token_id": IMAGE}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def processor(qwen_folder):
    return save_processor(qwen_folder, "qwen3-vl")


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """Self-signed ones, and their keys. The server trusts the first two."""
    folder = tmp_path_factory.mktemp("tls")
    for name, address in {
        "good": "127.0.0.2",
        "other": "127.0.0.3",
        "unknown": "127.0.0.2",
    }.items():
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        command += f"-subj /CN={name} -keyout {name}.key -out {name}.pem "
        command += f"-addext subjectAltName=IP:{address} -addext basicConstraints=CA:FALSE"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    trusted = [(folder / f"{name}.pem").read_text() for name in ("good", "other")]
    (folder / "trusted.pem").write_text("".join(trusted))
    return folder


@pytest.fixture(scope="session")
def seeing(qwen_folder, processor, certificates):
    """It answers with the prompt's own tokens. `localhost` is listed, and its address is not."""
    flags = ["--model-id", qwen_folder, "--backend", "synthetic", "--max-total-tokens", 700]
    flags += ["--limit-mm-per-prompt", '{"image": 12}', "--max-image-pixels", 10_000]
    flags += ["--max-image-bytes", 100_000, "--allowed-media-domains", "localhost", "127.0.0.2"]
    with Server(*flags, env={"SSL_CERT_FILE": certificates / "trusted.pem"}) as server:
        yield server


class _Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        url = urlsplit(self.path)
        bodies = {"/picture": saved(picture(0)), "/large": bytes(200_000)}
        target = {"/redirect": dict(parse_qsl(url.query)).get("to"), "/loop": "/loop"}.get(url.path)
        self.send_response(302 if target else 200 if url.path in bodies else 404)
        if target:
            self.send_header("Location", target)
        if url.path == "/picture":
            self.send_header("Content-Length", len(bodies[url.path]))
        self.end_headers()
        self.wfile.write(bodies.get(url.path, b""))

    def log_message(self, *_):
        pass


def _host(address, tls=None):
    with ThreadingHTTPServer((address, 0), _Host) as host:
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        host.paths, host.url = [], f"{'https' if tls else 'http'}://{address}:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture
def listed_host():
    yield from _host("127.0.0.2")


@pytest.fixture
def secure_host(request, certificates):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*(certificates / f"{request.param}.{kind}" for kind in ("pem", "key")))
    yield from _host("127.0.0.2", tls)


@pytest.fixture
def unlisted_host():
    yield from _host("127.0.0.1")

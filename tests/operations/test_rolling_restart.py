"""Two replicas behind the shipped nginx configuration lose no request while each restarts."""

import contextlib
import itertools
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.operations.clients import ask, connect, free_port, metrics
from tests.operations.routes import MAIN_ROUTES

EXAMPLE = Path(__file__).parents[2] / "deploy/nginx/tgi-trtllm.conf"
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
FLAGS = ["--backend", "synthetic", "--synthetic-step-seconds", 0.02]
TOKENS = 15


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def accepts(server):
    with contextlib.suppress(ConnectionRefusedError), connect(server):
        return True
    return False


@contextlib.contextmanager
def nginx(folder, replicas):
    proxy = SimpleNamespace(port=free_port())
    site = EXAMPLE.read_text()
    for example, server in zip((3000, 3001, 8080), (*replicas, proxy), strict=True):
        site = site.replace(f"127.0.0.1:{example}", f"localhost:{server.port}")
    site = site.replace("localhost:", "127.0.0.1:")
    scratch = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{name}_temp_path {folder}/{name};" for name in scratch)
    config = folder / "nginx.conf"
    config.write_text(
        f"daemon off; master_process off; pid {folder}/pid; error_log stderr crit; events {{}}"
        f"http {{ access_log off; {paths}\n{site} }}"
    )
    with subprocess.Popen([NGINX, "-e", "stderr", "-c", config]) as process:
        try:
            wait_until(lambda: accepts(proxy))
            yield proxy
        finally:
            process.kill()


@pytest.mark.skipif(not NGINX, reason="needs nginx")
def test_no_request_is_lost(start_server, tmp_path):
    replicas = [start_server(*FLAGS) for _ in range(2)]
    done = threading.Event()

    def client(proxy, route):
        return [ask(proxy, route, TOKENS) for _ in iter(done.is_set, True)]

    def wait_for_answers(replica):
        wait_until(lambda: metrics(replica)["tgi_request_success"] >= 5)

    with nginx(tmp_path, replicas) as proxy, ThreadPoolExecutor(12) as threads:
        clients = [threads.submit(client, proxy, route) for route in MAIN_ROUTES * 2]
        try:
            for old in replicas:
                wait_for_answers(old)
                assert old.stop() == 0
                wait_for_answers(start_server(*FLAGS, "--port", old.port))
        finally:
            done.set()
    assert set(itertools.chain(*(client.result() for client in clients))) == {TOKENS}

"""nginx on a free loopback port, with the shipped configuration."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import httpx

from tests.operations.clients import free_port

SITE = (Path(__file__).parents[2] / "deploy/nginx/tgi-trtllm.conf").read_text()
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")


@contextlib.contextmanager
def nginx(folder, ports, site=SITE):
    """`ports` are the replicas'. Each response names those it tried in its `tried` header."""
    servers = re.compile(r"(?: *server 127\.0\.0\.1:\d+(.*)\n)+")
    site = servers.sub("".join(rf"server 127.0.0.1:{port}\1\n" for port in ports), site)
    scratch = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{name}_temp_path {folder}/{name};" for name in scratch)
    config = folder / "nginx.conf"
    port = free_port()
    config.write_text(
        f"daemon off; master_process off; pid {folder}/pid; error_log stderr crit; events {{}}"
        f"http {{ access_log off; add_header tried $upstream_addr always; {paths}\n"
        f"{site.replace('listen 127.0.0.1:8080', f'listen 127.0.0.1:{port}')} }}"
    )
    url = f"http://127.0.0.1:{port}"
    with (
        subprocess.Popen([NGINX, "-e", "stderr", "-c", config]) as process,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        try:
            _wait_until_listening(process, port)
            yield SimpleNamespace(port=port, url=url, http=http)
        finally:
            process.kill()


def _wait_until_listening(process, port):
    deadline = time.monotonic() + 30
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    raise RuntimeError(f"nginx did not start; its exit code is {process.poll()}")

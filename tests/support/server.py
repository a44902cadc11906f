"""Runs the real command in a process of its own."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time

import httpx

from tests.support.models import DEFAULT_MODEL

COMMAND = [sys.executable, "-m", "tgi_trtllm"]
START_SECONDS = 240
# The command reads these as options, and shells and containers often set them.
AMBIENT_OPTIONS = {
    *("API_KEY", "AUTH_TOKEN", "VLLM_API_KEY"),
    *("DEVICE", "HOSTNAME", "LOG_LEVEL", "MODEL_ID", "PORT", "REVISION"),
}


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if name not in AMBIENT_OPTIONS}
    given = {name: str(value) for name, value in (extra or {}).items()}
    return {"OMP_NUM_THREADS": "1", **inherited, **given}


def run_cli(*arguments, env=None, command=COMMAND, timeout=START_SECONDS, **options):
    """Runs a command to its end. Whatever it was given, it may not print a traceback."""
    result = subprocess.run(
        [*command, *map(str, arguments)],
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert "Traceback (most recent call last)" not in result.stderr, result.stderr
    return result


class Server:
    """`tgi-trtllm serve` on a free loopback port; with `ready`, it is healthy on return."""

    def __init__(self, *flags, env=None, ready=True, command=COMMAND):
        flags = [str(flag) for flag in flags]
        if "--model-id" not in flags and "MODEL_ID" not in (env or {}):
            flags = ["--model-id", DEFAULT_MODEL, *flags]
        self.process = subprocess.Popen(
            [*command, "serve", "--port", "0", *flags],
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.pid = self.process.pid
        self.port = self.url = self.http = None
        self._lines = []
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        if ready:
            try:
                self.wait_ready()
            except BaseException:
                self.kill()
                raise

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    @property
    def log(self):
        """Standard output and standard error so far."""
        return "".join(self._lines)

    def wait_for_log(self, pattern, timeout=START_SECONDS):
        return self._wait_for(
            f"a log line {pattern!r}", lambda: re.search(pattern, self.log), timeout
        )

    def wait_listening(self):
        if self.http is None:
            self.port = int(self.wait_for_log(r"(?i)listening on http://\S+:(\d+)")[1])
            self.url = f"http://127.0.0.1:{self.port}"
            self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def wait_ready(self):
        self.wait_listening()
        self._wait_for("a healthy server", self._is_healthy, START_SECONDS)

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self, timeout=60):
        """Returns the exit code, once the log is complete."""
        code = self.process.wait(timeout)
        self._reader.join(5)
        return code

    def stop(self):
        """Stops the server as a supervisor would, and returns its exit code."""
        if self.http is not None:
            self.http.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(20)
        return self.kill()

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        return self.wait()

    def _read_log(self):
        with self.process.stdout as output:
            for line in output:
                self._lines.append(line)

    def _is_healthy(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def _wait_for(self, what, check, timeout):
        deadline = time.monotonic() + timeout
        while True:
            ended = not self._reader.is_alive()
            if result := check():
                return result
            if ended:
                raise RuntimeError(f"exit code {self.wait()} before {what}:\n{self.log}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout} s for {what}:\n{self.log}")
            time.sleep(0.05)

"""Cancelling, closing and dying."""

import asyncio
import contextlib
import gc
import signal
import subprocess
import sys
import threading

import pytest

from tests.executor.stand_in import ROOT, echo_engine, stand_in_environment
from tests.support.server import environment
from tgi_trtllm import LLM, UserError

# With one place in the batch, a request that was not cancelled holds up the next for an hour.
ONE_AT_A_TIME = {
    "backend": "synthetic",
    "max_batch_size": 1,
    "synthetic_step_seconds": 0.01,
    "max_total_tokens": 400_000,
}
ONE_TOKEN = {"max_tokens": 1}


@pytest.fixture(scope="module")
def narrow(default_model):
    with LLM(default_model, **ONE_AT_A_TIME) as llm:
        yield llm


def test_ctrl_c_cancels_and_keeps_the_model(narrow):
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        narrow.generate(["a", "b", "c"])
    signal.signal(signal.SIGINT, previous)
    assert narrow.generate("d", ONE_TOKEN).text == "d"


def test_leaving_a_stream_cancels_it(narrow):
    for _ in narrow.stream("a"):
        break
    assert narrow.generate("d", ONE_TOKEN).text == "d"


def test_a_refused_prompt_cancels_its_companions(narrow):
    with pytest.raises(UserError):
        narrow.generate(["a", ""])
    assert narrow.generate("d", ONE_TOKEN).text == "d"


def test_cancelling_a_task_cancels_its_request(narrow):
    async def give_up():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(narrow.generate_async("a"), 0.1)
        return await narrow.generate_async("d", ONE_TOKEN)

    assert asyncio.run(give_up()).text == "d"


def test_closing_ends_the_backend_and_every_call(default_model):
    before = set(threading.enumerate())
    with LLM(default_model, **ONE_AT_A_TIME) as llm:
        stream = llm.stream("a")
        next(stream)
        (backend,) = [t for t in set(threading.enumerate()) - before if t.name == "backend"]
    assert not backend.is_alive()
    with pytest.raises(RuntimeError, match="shut down"):
        list(stream)
    with pytest.raises(UserError, match="closed"):
        llm.generate("a")


def test_closing_lets_go_of_the_engine(default_model):
    from tgi_trtllm._embedded.engine import Engine

    def engines():
        gc.unfreeze()  # Frozen objects are not listed.
        return sum(type(each) is Engine for each in gc.get_objects())

    gc.collect()
    before = engines()
    with LLM(default_model, device="cpu", max_total_tokens=64) as llm:
        llm.generate("a", {"structured_outputs": {"choice": ["b"]}})
        assert engines() == before + 1
    assert engines() == before


def run_script(script, engine):
    return subprocess.run(
        [sys.executable, "-c", script, engine],
        env=environment(stand_in_environment()),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=200,
    )


def test_an_engine_runs_and_python_exits_without_a_close(tmp_path):
    script = (
        "import sys, tgi_trtllm; llm = tgi_trtllm.LLM(sys.argv[1]);"
        "print(llm.generate('a b', {'max_tokens': 3}).text)"
    )
    ran = run_script(script, echo_engine(tmp_path / "engine"))
    assert (ran.returncode, ran.stdout) == (0, "a ba\n"), ran.stderr


def test_a_backend_that_dies_raises_even_where_errors_are_kept(tmp_path):
    engine = echo_engine(tmp_path / "engine")
    script = (
        "import sys, time, tgi_trtllm; llm = tgi_trtllm.LLM(sys.argv[1])\n"
        "from tests.executor.stand_in import set_fault; from pathlib import Path\n"
        "set_fault(Path(sys.argv[1]), 'fail')\n"
        "for _ in range(200): llm.generate('a', raise_errors=False); time.sleep(0.1)"
    )
    assert "EngineStopped: The answer is incomplete" in run_script(script, engine).stderr


def test_an_engine_of_several_ranks_is_sent_to_the_server(tmp_path):
    script = "import sys, tgi_trtllm; tgi_trtllm.LLM(sys.argv[1])"
    ran = run_script(script, echo_engine(tmp_path / "engine", ranks=2))
    assert "2 ranks, which cannot run inside one process. Use the server" in ran.stderr


def test_importing_is_light():
    script = (
        "import sys; from tgi_trtllm import LLM, ray_data;"
        "print(sys.modules.keys() & {'torch', 'transformers', 'ray', 'tensorrt_llm'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"

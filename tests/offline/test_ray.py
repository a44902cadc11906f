"""One real Ray cluster of two CPUs, confined to loopback, runs every case in on_ray.py."""

import pickle
import sys
from pathlib import Path

import pytest

from tests.offline.jobs import assert_each_row_once, numbered_rows, write_jsonl
from tests.offline.namespace import run_confined
from tgi_trtllm import UserError
from tgi_trtllm.ray_data import ProcessorConfig

pytestmark = pytest.mark.timeout(900)

GREEDY = {"max_tokens": 4, "temperature": 0}
ROWS = [
    *({"prompt": f"{number}, {number + 1},", "sampling_params": GREEDY} for number in range(20)),
    {"messages": [{"role": "user", "content": "Name a river."}], "sampling_params": GREEDY},
    {"prompt": "The sky is", "sampling_params": GREEDY | {"logprobs": 2, "prompt_logprobs": 0}},
    {"prompt": "The sky is", "sampling_params": {"top_p": 7}},
    {"sampling_params": GREEDY},
]
FILE_ROWS = 3000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ray")


@pytest.fixture(scope="module")
def found(folder, default_model):
    (folder / "rows.pickle").write_bytes(pickle.dumps(ROWS))
    write_jsonl(folder / "in.jsonl", numbered_rows(FILE_ROWS))
    ran = run_confined([sys.executable, Path(__file__).with_name("on_ray.py")], folder, timeout=850)
    (folder / "ray.log").write_text(ran.stdout + ran.stderr)
    assert ran.returncode == 0, ran.stderr[-6000:]
    return pickle.loads((folder / "found.pickle").read_bytes())


@pytest.fixture
def rows(found):
    return sorted(found["data"], key=lambda row: row["id"])


def test_killing_an_actor_loses_and_repeats_no_row(folder, rows):
    assert (folder / "killed").exists()
    assert len(list(folder.glob("engine-*"))) == 3  # Two actors, and the one that took over.
    assert [row["id"] for row in rows] == list(range(len(ROWS)))


def test_two_actors_answer_as_one_process_does(rows, llm):
    expected = llm.generate([row["prompt"] for row in ROWS[:20]], GREEDY)
    expected.append(llm.chat(ROWS[20]["messages"], GREEDY))
    for row, result in zip(rows, expected, strict=False):
        assert (row["prompt"], row["generated_text"]) == (result.prompt, result.text)
        assert list(row["prompt_token_ids"]) == result.prompt_token_ids
        assert list(row["generated_tokens"]) == result.token_ids
        assert row["num_input_tokens"] == len(result.prompt_token_ids)
        assert (row["num_generated_tokens"], row["__inference_error__"]) == (4, "")


def test_log_probabilities_have_vllms_shape(rows, reference):
    row, expected = rows[21], reference.greedy("The sky is", 4)
    chosen = [position[id] for position, id in zip(row["logprobs"], expected.ids, strict=True)]
    assert [each["logprob"] for each in chosen] == pytest.approx(expected.logprobs, abs=1e-3)
    assert [each["rank"] for each in chosen] == [1] * 4
    assert [position is None for position in row["prompt_logprobs"]] == [True, False, False]


def test_a_bad_row_carries_its_error(rows):
    assert "`top_p` must be between" in rows[22]["__inference_error__"]
    assert "no `prompt` or `messages`" in rows[23]["__inference_error__"]


def test_the_documented_example(found):
    assert sorted(row["item"] for row in found["example"]) == ["river", "tree"]
    assert all(row["answer"].startswith("system") for row in found["example"])
    assert set(found["example"][0]) == {"item", "answer", "__inference_error__"}


def test_the_batch_command_outlives_a_replica(found, folder):
    log = (folder / "batch.log").read_text()
    assert found["replicas"] == {"status": 0, "actors": 2}, log
    assert "A replica died" in log
    assert_each_row_once(folder / "out.jsonl", FILE_ROWS)


def test_nothing_outlives_a_killed_job_that_started_a_cluster(tmp_path, default_model):
    ran = run_confined([sys.executable, "-m", "tests.offline.killed_on_ray"], tmp_path)
    assert (ran.returncode, ran.stdout) == (0, ""), ran.stderr[-4000:]


def test_each_replica_is_made_with_gpus_of_its_own(found):
    first, second = (set(devices.split(",")) for devices in found["devices"])
    assert (len(first), first | second) == (2, {"0", "1", "2", "3"})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"engine_kwargs": {"tensor_parallel_size": 2}}, "Use `num_shard`"),
        ({"concurrency": 0}, "`concurrency` must be a whole number"),
        ({"concurrency": (2, 1)}, r"\(least, most\)"),
    ],
)
def test_a_wrong_config_shows_before_any_actor(fields, message):
    with pytest.raises(UserError, match=message):
        ProcessorConfig(model_source="any", **fields)

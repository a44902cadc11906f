"""Reused prefixes: their answers, their namespaces and their tier in host memory."""

from tests.conformance.setups import Crowded, with_setups

SCORED = {"logprobs": 0, "return_token_ids": True}


def test_a_reused_prefix_gives_the_same_answer_and_is_counted(backend, oracle):
    prompt = "Log of the night ferry. " + " ".join(f"Bell {n} rang." for n in range(12)) + " Bell"
    for _ in range(2):
        answer = backend.generate(prompt, 3)
        oracle.assert_greedy(prompt, answer.ids)
        oracle.assert_logprobs(prompt, answer.ids, answer.logprobs)
    usage = backend.complete(prompt, 1)["usage"]
    assert 0 < usage["prompt_tokens_details"]["cached_tokens"] < usage["prompt_tokens"]


def test_a_salt_names_a_cache_of_its_own(backend):
    prompt = "Code of the salt store. " + " ".join(f"Door {n} is shut." for n in range(12))

    def reuses(salt):
        return backend.cached_tokens(prompt, cache_salt=salt) > 0

    salts = ["ours", "theirs", None, ""]
    assert [reuses(salt) for salt in salts] == [False, False, False, False]
    assert [reuses(salt) for salt in salts] == [True, True, True, False]


@with_setups(Crowded)
def test_a_prefix_returns_from_the_host_tier_to_its_own_namespace(backend, oracle):
    first, *others = (
        f"Store {store}. " + " ".join(f"Door {n} is shut." for n in range(40)) for store in range(7)
    )
    assert sum(len(oracle.encode(prompt)) for prompt in others) > 1.25 * Crowded.CACHE_TOKENS
    for prompt in (first, *others):
        assert backend.cached_tokens(prompt, cache_salt="ours") == 0
    assert backend.cached_tokens(first, cache_salt="theirs") == 0

    [choice] = (answer := backend.complete(first, 4, cache_salt="ours", **SCORED))["choices"]
    usage = answer["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0.75 * usage["prompt_tokens"]
    oracle.assert_greedy(first, choice["token_ids"])
    oracle.assert_logprobs(first, choice["token_ids"], choice["logprobs"]["token_logprobs"])


@with_setups(Crowded)
def test_the_host_tier_counts_neither_as_room_nor_as_use(backend):
    backend.idle()
    with backend.open_request("/v1/completions", prompt="Hi", max_tokens=500, ignore_eos=True):
        busy = backend.metrics_when(lambda now: now["batch_current_max_tokens"] > 0)
    assert busy["batch_current_max_tokens"] <= busy["batch_max_total_tokens"]
    assert busy["batch_max_total_tokens"] == Crowded.CACHE_TOKENS < busy["host_cache_max_tokens"]
    backend.idle()

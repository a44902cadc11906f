"""With FP8 weights, how a prompt is read must not decide whether its activations are rounded."""

import pytest

from tests.embedded.driving import LIKE_A_GPU, answer, assert_same, load, random_prompt


@pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["eager", "padded"])
@pytest.mark.parametrize("length", [33, 40, 48, 70, 130])
def test_a_cached_prompt_gets_the_same_answer(tiny, settings, length):
    engine, prompt = load(tiny.folder, settings, quantize="fp8"), random_prompt(length, length)
    first, again = (answer(engine, prompt, 12) for _ in range(2))
    assert again.prefill.cached_tokens == (length - 1) // 16 * 16
    assert_same(again, first)


def test_a_chunked_prompt_gets_the_same_answer(tiny):
    whole, chunked = (
        answer(load(tiny.folder, quantize="fp8", max_batch_prefill_tokens=rows), range(41), 12)
        for rows in (64, 20)
    )
    assert_same(chunked, whole)

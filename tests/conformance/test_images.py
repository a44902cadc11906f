"""Images give transformers' prompts and answers, or are refused by name."""

from functools import partial

from tests.conformance.client import at_once
from tests.conformance.setups import Gemma3, Qwen3Vl, with_setups
from tests.images.checkpoints import picture, user, with_urls

OPTIONS = {"temperature": 0, "logprobs": True, "return_token_ids": True}


def ask(backend, chat, count, **options):
    body = {"messages": with_urls(chat), "max_tokens": count, **OPTIONS, **options}
    return backend.post("/v1/chat/completions", **body)


def test_a_text_model_refuses_an_image(backend):
    messages = with_urls([user(picture(0), "What is this?")])
    assert not backend.honours("images", "/v1/chat/completions", "image", messages=messages)


@with_setups(Qwen3Vl, Gemma3)
def test_images_and_text_share_a_batch(backend, oracle):
    chats = [
        [user("One\n", picture(0), "and", picture(1, (30, 80)))],
        [user("One\n", picture(2), "and", picture(1, (30, 80)))],
        [user("No picture.")],
    ]
    assert backend.can["images"]
    answers = at_once(*(partial(ask, backend, chat, 40) for chat in chats))
    for chat, answer in zip(chats, answers, strict=True):
        oracle.assert_answer(chat, answer)
    # TensorRT-LLM shows a logits processor ids outside the vocabulary in an image's place.
    ask(backend, chats[0], 4, repetition_penalty=1.5)


@with_setups(Qwen3Vl)
def test_the_same_pixels_in_another_shape_are_another_image(backend, oracle):
    wide, tall = picture(0, (512, 384)), picture(0, (384, 512))
    assert wide.tobytes() == tall.tobytes()

    def usage(*images):
        chat = [user(*images, "What is this?")]
        oracle.assert_answer(chat, answer := ask(backend, chat, 1))
        return answer["usage"]

    alone = usage(wide)["prompt_tokens"]
    usage(tall)
    both = usage(wide, wide)
    of_an_image = both["prompt_tokens"] - alone
    assert both["prompt_tokens_details"]["cached_tokens"] >= 0.8 * of_an_image
    usage(wide, tall)

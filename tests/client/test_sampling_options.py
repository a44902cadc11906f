"""The SDK takes the sampling options that the server declares, on every call."""

import pytest

from tests.api.test_sampling_options import REQUESTS
from tgi_trtllm_client import errors
from tgi_trtllm_client._calls import SamplingOptions

CALLS = {
    "generate": lambda client, **options: client.generate("a", **options),
    "generate_stream": lambda client, **options: list(client.generate_stream("a", **options)),
    "chat": lambda client, **options: client.chat([{"role": "user", "content": "a"}], **options),
}


@pytest.fixture(scope="module")
def declared(synthetic_server):
    """The fields that the requests of all APIs share."""
    schemas = synthetic_server.http.get("/api-doc/openapi.json").json()["components"]["schemas"]
    return set.intersection(*(set(schemas[name]["properties"]) for name in REQUESTS))


def test_it_has_no_option_that_the_server_would_ignore(declared):
    assert set(SamplingOptions.__annotations__) <= declared


@pytest.mark.parametrize("call", CALLS)
def test_every_declared_option_reaches_the_server(connect, synthetic_server, declared, call):
    client = connect(synthetic_server.url)
    assert "min_p" in declared
    for name in sorted(declared):
        with pytest.raises(errors.ValidationError, match=name):
            CALLS[call](client, **{name: [["of no option's type"]]})


@pytest.mark.parametrize("call", CALLS)
def test_a_misspelt_option_is_not_sent(connect, synthetic_server, call):
    with pytest.raises(TypeError, match=rf"{call}\(\) has no option 'minp'"):
        CALLS[call](connect(synthetic_server.url), minp=0.1)


def test_options_that_text_generation_lacks_take_effect(connect, server):
    client = connect(server.url)
    response = client.generate("a", max_new_tokens=2, logit_bias={1234: 100})
    assert [token.id for token in response.details.tokens] == [1234, 1234]
    events = client.generate_stream("a", logit_bias={1234: 100}, stop_token_ids=[1234])
    assert [event.token.id for event in events] == [1234]

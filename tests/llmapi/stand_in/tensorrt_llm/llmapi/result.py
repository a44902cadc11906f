import asyncio
from dataclasses import dataclass, field


class RequestError(RuntimeError):
    pass


@dataclass(slots=True)
class Logprob:
    logprob: float


@dataclass(slots=True)
class CompletionOutput:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: str | None = None


class RequestOutput:
    """Each step yields this same object, with its lists grown."""

    def __init__(self, parameters, abort):
        self.outputs = [CompletionOutput()]
        self.finished = False
        self.cached_tokens = 0
        self.decoding_iter = 0
        self._parameters = parameters
        self._abort = abort
        # As in the library, a result that was made outside an event loop cannot be awaited.
        self._loop = asyncio.get_running_loop()
        self._responses = asyncio.Queue()

    def abort(self):
        self._abort()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        response = await self._responses.get()
        if isinstance(response, Exception):
            raise response
        output = self.outputs[0]
        output.token_ids += response.tokens
        output.logprobs += response.logprobs
        output.prompt_logprobs += response.prompt_logprobs
        output.finish_reason = response.finish_reason
        self.finished = response.finish_reason is not None
        self.cached_tokens, self.decoding_iter = response.cached_tokens, response.iteration
        if response.at_stop_word and not self._parameters.include_stop_str_in_output:
            del output.token_ids[-1]
        return self

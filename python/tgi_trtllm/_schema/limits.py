"""Why a schema is refused, and the bound on the work that one may cause."""

import time

_STEPS = 1_000_000
"""One is a few microseconds. Schemas are the clients', and a short one can need years."""
_STEPS_WITH_THE_GIL = 100


class SchemaError(Exception):
    """The schema is invalid, or holds a constraint that no grammar of ours enforces."""


class TooComplex(SchemaError):
    pass


class Budget:
    def __init__(self) -> None:
        self._left = _STEPS

    def spend(self, steps: int = 1) -> None:
        # An engine's loop would otherwise wait 5 ms each time that it takes the GIL back.
        if self._left % _STEPS_WITH_THE_GIL < steps:
            time.sleep(0)
        self._left -= steps
        if self._left < 0:
            raise TooComplex("its patterns and alternatives combine in too many ways")

"""Which states a capture keeps, and where."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tgi_trtllm._errors import UserError

FORMATS = ("speculators", "specforge", "modelopt")
MOONCAKE = "mooncake://"


@dataclass(frozen=True)
class Spec:
    output: str
    format: str
    """One of `FORMATS`, or "torchspec" for a Mooncake store."""
    layers: tuple[int, ...]
    """Each names the residual stream that enters it. They rise."""
    final_layer: bool
    depth: int
    """The model's number of layers."""

    @property
    def kept_layers(self) -> tuple[int, ...]:
        """`depth` is the last layer's output, and one more is that after the final norm."""
        final = self.depth + (self.format != "speculators")
        return (*self.layers, final) if self.final_layer else self.layers


def choose_format(output: str, format: str | None) -> tuple[str, str]:
    """Also returns the output as any process would find it."""
    if output.startswith(MOONCAKE):
        if format is not None:
            raise UserError("A Mooncake store holds TorchSpec's layout. Leave out --format.")
        return output, "torchspec"
    if "://" in output or not output:
        raise UserError(f"--output is {output!r}. Give a folder, or {MOONCAKE}HOST:PORT/PREFIX.")
    if format not in (None, *FORMATS):
        raise UserError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}.")
    return str(Path(output).expanduser().absolute()), format or FORMATS[0]


def choose_layers(asked: Sequence[int] | None, depth: int) -> tuple[int, ...]:
    from tgi_trtllm._embedded.worker.drafters.eagle_config import default_aux_layers

    layers = list(default_aux_layers(depth) if asked is None else asked)
    valid = all(type(layer) is int and 0 <= layer <= depth for layer in layers)
    if not (layers and valid and len(set(layers)) == len(layers)):
        raise UserError(
            f"--layers needs different numbers from 0 to {depth}, the model's depth, and "
            f"{'the default would be' if asked is None else 'it is'} {layers}."
        )
    return tuple(sorted(layers))

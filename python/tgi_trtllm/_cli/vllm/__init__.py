"""Lets `serve` take the command line of `vllm serve`."""

import click

from tgi_trtllm._cli.command import Command
from tgi_trtllm._cli.vllm.arguments import Reader
from tgi_trtllm._cli.vllm.flags import IGNORED, ONE, REFUSED, SWITCH
from tgi_trtllm._cli.vllm.translation import TRANSLATED, Translation

__all__ = ["Translation", "VllmCommand"]


class VllmCommand(Command):
    """Rewrites its arguments before click reads them, and gives its function the keyword `vllm`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {
            name: option
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
            for name in (*option.opts, *option.secondary_opts)
        }
        takes = {name: SWITCH if option.is_flag else ONE for name, option in options.items()}
        takes |= {name: flag.takes for name, flag in (IGNORED | REFUSED | TRANSLATED).items()}
        translation = Translation(Reader(takes).read(args), options)
        rest = super().parse_args(ctx, translation.words)
        ctx.params.update(translation.values, vllm=translation)
        return rest

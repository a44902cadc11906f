"""The list of `--lora-adapters`, as TGI writes it."""

from tgi_trtllm._errors import UserError


def parse_adapters(text: str | None) -> dict[str, str]:
    """Each adapter's name, and its source: a folder, or a Hub id with an optional `@revision`."""
    sources: dict[str, str] = {}
    for entry in filter(str.strip, (text or "").split(",")):
        name, equals, source = map(str.strip, entry.partition("="))
        if not equals:
            name, source = name.partition("@")[0], name
        if not (name and source):
            raise UserError(
                f"--lora-adapters has {entry.strip()!r}. Each entry is org/repo, "
                "org/repo@revision or name=path."
            )
        if name in sources:
            raise UserError(f"--lora-adapters names {name} twice. Give one of them a name=.")
        sources[name] = source
    return sources

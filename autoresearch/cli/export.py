"""The export command: hands a run's winners to a format. It needs no device."""

from collections.abc import Mapping

from autoresearch.cli import config
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.config_dir import use_config_dir
from autoresearch.cli.display import Display
from autoresearch.cli.winners import runs_by_backend, winners
from autoresearch.errors import UsageError, unknown
from autoresearch.exporting import Format, Request, Undoable

_KEYS = ("format", "run", "out", "name", "checkout", "undo")


def export(arguments: Arguments) -> int:
    if flags := use_config_dir(arguments.flags):
        raise UsageError(f"export takes no {flags[0]}")
    keys = {key: value.lower() for key, _, value in (o.partition("=") for o in arguments.overrides)}
    for key in keys.keys() - _KEYS:
        raise unknown("key", key, _KEYS)
    formats = {owner: backend.export_formats for owner, backend in config.backends().items()}
    name, owners = _chosen(keys.get("format"), formats)
    example, say = next(iter(owners.values())), Display().say
    taken = {"format", "run", *example.keys, *["undo"] * isinstance(example, Undoable)}
    for key in sorted({*keys, *arguments.paths} - taken):
        raise UsageError(f"format={name} takes no {key}=, only {'= and '.join(example.keys)}=")
    if (undo := keys.get("undo", "false")) not in ("true", "false"):
        raise UsageError(f"undo={undo} must be true or false")
    if undo == "true" and isinstance(example, Undoable):
        example.undo(Request(arguments.paths), say)
        return 0
    if (path := arguments.paths.get("run")) is None:
        raise UsageError(f"export needs a run, such as: export run=runs/NAME format={name}")
    runs = runs_by_backend(path, say)
    for backend, (run, *_) in runs.items():
        if backend not in formats:
            raise UsageError(
                f"{run} is a run of backend={backend}: install it, or add --config-dir"
            )
        if backend not in owners:
            has = f"; it has format={'|'.join(formats[backend])}" if formats[backend] else ""
            raise UsageError(
                f"{run} is a run of backend={backend}, and format={name} is for "
                f"{' and '.join(owners)}{has}"
            )
    if len(runs) > 1:
        raise UsageError(f"{path} has runs of {' and '.join(runs)}: export its folders one by one")
    chosen = owners[next(iter(runs))] if runs else example
    found = [winner for each in runs.values() for run in each for winner in winners(run, say)]
    request = Request({"out": path / "export" / name} | arguments.paths, keys.get("name"))
    return 0 if chosen.write(found, request, say) else 1


def _chosen(
    name: str | None, formats: Mapping[str, Mapping[str, Format]]
) -> tuple[str, dict[str, Format]]:
    """The format's name, and the format of that name of each backend that has one."""
    names = sorted({each for own in formats.values() for each in own})
    if name is None:
        raise UsageError(f"export needs a format: format={'|'.join(names)}")
    if name not in names:
        raise unknown("format", name, names)
    return name, {owner: own[name] for owner, own in formats.items() if name in own}

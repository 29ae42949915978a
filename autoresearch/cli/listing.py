"""The list command: backends, tasks, and the kernels that each pair has."""

import sys

from autoresearch import catalogue
from autoresearch.cli import config
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.config_dir import use_config_dir
from autoresearch.cli.display import Display
from autoresearch.errors import UsageError, unknown
from autoresearch.kernel import Kernel


def listing(arguments: Arguments) -> int:
    if "kernel" in arguments.paths:
        return _print_kernel(arguments)
    if arguments.overrides or use_config_dir(arguments.flags):
        raise UsageError("list takes no settings, unless kernel= names one to print")
    display, backends = Display(), config.backends()
    default = config.with_backend([])[0].partition("=")[2]
    display.say("Backends", "bold")
    for name, backend in backends.items():
        state = "present" if backend.is_present() else "no device here: checks, and does not time"
        display.say(f"  {name:<12} {state}{', the default' if name == default else ''}")
    for name in config.choices("backend").keys() - backends.keys():
        try:
            config.backend_named(name)
        except UsageError as error:
            display.say(f"  {name:<12} does not load: {error}")
    for task in config.choices("task"):
        example = config.default_task(task, default)
        inputs = map(str, example.inputs)
        options = [f"task.{name}={str(value).lower()}" for name, value in example.options.items()]
        display.say(
            f"\ntask={task}: run({', '.join(inputs)})  {' '.join(options)}".rstrip(), "bold"
        )
        for name, backend in backends.items():
            if kernels := catalogue.shipped_kernels(backend, task):
                label = config.default_task(task, name).label.removeprefix(f"{task} ")
                display.say(f"  {name:<12} {label}: {_names(kernels)}")
    display.say("\ntask=custom task.path=FILE: your own operation, with example inputs", "bold")
    return 0


def _names(kernels: list[Kernel]) -> str:
    """Each family once, after which come the formats."""
    formats = [str(kernel.built_in.get("format", "")) for kernel in kernels]
    names = [
        kernel.name.replace(format, "FORMAT") if format else kernel.name
        for kernel, format in zip(kernels, formats, strict=True)
    ]
    listed = " ".join(sorted(set(formats))).strip()
    return ", ".join(dict.fromkeys(names)) + (listed and f"; FORMAT: {listed}")


def _print_kernel(arguments: Arguments) -> int:
    """A shipped kernel as one whole file, to start from."""
    given = dict(each.split("=", 1) for each in config.with_backend(arguments.overrides))
    if given.keys() != {"task", "backend"} or use_config_dir(arguments.flags):
        raise UsageError("list kernel=NAME takes task=NAME, and backend=NAME if need be")
    for group, name in given.items():
        if name not in config.choices(group):
            raise unknown(group, name, config.choices(group))
    backend, wanted = config.backend_named(given["backend"]), str(arguments.paths["kernel"])
    kernels = {kernel.name: kernel for kernel in catalogue.shipped_kernels(backend, given["task"])}
    if not kernels:
        raise UsageError(f"backend {backend.name} has no task {given['task']}: see list")
    if wanted not in kernels:
        raise unknown("kernel", wanted, kernels)
    sys.stdout.buffer.write(kernels[wanted].source.encode())
    return 0

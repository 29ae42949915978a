"""The list command: backends, tasks, and the kernels that each pair has."""

from autoresearch import catalogue
from autoresearch.cli import config
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.errors import UsageError


def listing(arguments: Arguments) -> int:
    if arguments.overrides or arguments.flags:
        raise UsageError("list takes no settings")
    display, backends = Display(), config.backends()
    default = config.with_backend([])[0].partition("=")[2]
    display.say("Backends", "bold")
    for name, backend in backends.items():
        state = "present" if backend.is_present() else "no device here: checks, and does not time"
        display.say(f"  {name:<12} {state}{', the default' if name == default else ''}")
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
                display.say(f"  {name:<12} {label}: {', '.join(k.name for k in kernels)}")
    return 0

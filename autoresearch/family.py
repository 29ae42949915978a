"""A family of kernel files: one Jinja2 template, rendered for each format that it lists.

Jinja2's usual delimiters occur in C and PTX, so these are `<% statement %>`, `${value}` and
`<# comment #>`. A template begins `<% set formats = [...] %>`, and is given `format`.
One that lists none is a single kernel, which only shares its parts with others.
"""

import functools
from pathlib import Path

import jinja2

SUFFIX = ".py.j2"


def formats(path: Path) -> list[str]:
    tree = _environment(path.parents[2]).parse(path.read_text(encoding="utf-8"))
    listed = next(tree.find_all(jinja2.nodes.List))
    return list(listed.as_const())


def render(path: Path, format: str | None = None) -> str:
    """`path` is in a backend's `kernels/<task>` or `baselines/<task>`."""
    backend = path.parents[2]
    template = _environment(backend).get_template(path.relative_to(backend).as_posix())
    return template.render(format=format)


@functools.cache
def _environment(backend: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([backend, backend / "kernels"]),
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="${",
        variable_end_string="}",
        comment_start_string="<#",
        comment_end_string="#>",
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )

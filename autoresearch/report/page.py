"""Renders a page. Whatever is put into one is text: it has no script, and loads nothing."""

import datetime
import functools
from pathlib import Path
from urllib.parse import quote

import jinja2

from autoresearch import __version__
from autoresearch.report import wording
from autoresearch.rewrite import Cost
from autoresearch.text import printable


def provisionally(verdict: str, reason: str | None) -> str:
    return f"{verdict}; provisional, since {reason}" if reason else verdict


def spending_figures(cost: Cost) -> list[tuple[str, str]]:
    if cost.unpriced_tokens:
        return [(f"{cost.tokens:,}", "tokens")]
    return [(f"${max(cost.usd, 0):,.2f}", f"for {cost.tokens:,} tokens")] if cost.tokens else []


def render(name: str, **values: object) -> bytes:
    written = datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    template = _environment().get_template(f"{name}.html.j2")
    return template.render(values, written=written, version=__version__).encode()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(wording=wording, provisionally=provisionally)
    # Within the folder, whatever the name: never a scheme or another host.
    environment.filters["link"] = lambda name: quote(name, safe="", errors="surrogateescape")
    return environment

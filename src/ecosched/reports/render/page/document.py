"""HTML that loads nothing: the templates, style and scripts that all pages share."""

import base64
import gzip
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from ecosched import __version__
from ecosched.formats import units

_HERE = __name__.rpartition(".")[0]


@dataclass(frozen=True)
class Headline:
    label: str
    value: str
    remark: str = ""
    tone: str = ""


@cache
def asset(name: str, package: str = _HERE) -> str:
    raw = (files(package) / name).read_bytes()
    return (gzip.decompress(raw) if name.endswith(".gz") else raw).decode()


def _harmless(value: Any) -> Any:
    return units.spelled_out(value) if type(value) is str else value


@cache
def templates(package: str = _HERE) -> jinja2.Environment:
    """Those of a package, which may build on ours."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(each, "") for each in (package, _HERE)]),
        autoescape=True,
        finalize=_harmless,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def render(template: jinja2.Template, script: str, styles: Sequence[str], **values: Any) -> str:
    """Of a template that extends base.html. No script can run there but ours and this one."""
    scripts = [asset("echarts.min.js.gz"), asset("charts.js"), script]
    digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    return template.render(
        style=Markup("".join([asset("page.css"), *styles])),
        scripts=list(map(Markup, scripts)),
        digests=Markup(" ".join(f"'sha256-{digest}'" for digest in digests)),
        version=__version__,
        **values,
    )

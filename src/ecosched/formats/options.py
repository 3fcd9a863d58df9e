"""Declaring an option once, as a dataclass's field, for the command line and for Python."""

import numbers
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import field, fields, is_dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypeVar

from ecosched.errors import InputError

_Spec = TypeVar("_Spec")
Parser = Callable[[str, str], Any]
"""From the text, and the name to blame for it, to a checked value."""


class Option(NamedTuple):
    flag: str
    parse: Parser | None  # None for a switch
    metavar: str | None
    help: str
    many: bool = False
    unit: str = ""  # of a bare number from Python
    only: Collection[str] = ()  # the commands that take it, if not all do

    @property
    def keyword(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")

    def value_of(self, given: object) -> Any:
        if not self.parse:
            return parse_switch(str(given), self.flag)
        if not self.many:
            return self.parse(self.text(given), self.flag)
        items = given if isinstance(given, list | tuple | set | range) else [given]
        return tuple(self.parse(self.text(item), self.flag) for item in items)

    def text(self, given: object) -> str:
        if isinstance(given, timedelta):
            return f"{given.total_seconds():f}s"
        if isinstance(given, datetime):
            return given.isoformat()
        if isinstance(given, os.PathLike):
            return os.fsdecode(given)
        if isinstance(given, numbers.Real):
            return f"{given}{self.unit}"
        return str(getattr(given, "id", given))  # a job stands for its id


def option(
    flag: str, parse: Parser, metavar: str, help: str, default: object = None, **more: Any
) -> Any:
    declaration = Option(flag, parse, metavar, help, **more)
    return field(default=() if declaration.many else default, metadata={"option": declaration})


def switch(flag: str, help: str, only: Collection[str] = ()) -> Any:
    return field(default=False, metadata={"option": Option(flag, None, None, help, only=only)})


def declared(kind: Any, command: str | None = None) -> dict[str, Option]:
    """By keyword, with those of the dataclasses inside."""
    found: dict[str, Option] = {}
    for each in fields(kind):
        if is_dataclass(each.type):
            found |= declared(each.type, command)
        elif (one := each.metadata.get("option")) and (
            not (command and one.only) or command in one.only
        ):
            found[one.keyword] = one
    return found


def parsed(kind: Any, given: Mapping[str, object]) -> dict[str, Any]:
    """By field, the values of those options that were given."""
    values = {}
    for each in fields(kind):
        if isinstance(each.type, type) and is_dataclass(each.type):
            if inner := parsed(each.type, given):
                values[each.name] = each.type(**inner)
        elif (one := each.metadata.get("option")) and given.get(one.keyword) is not None:
            values[each.name] = one.value_of(given[one.keyword])
    return values


def check_name(name: str, known: Collection[str], what: str, where: str = "") -> None:
    if name not in known:
        import difflib

        near = difflib.get_close_matches(name, known, 1)
        raise InputError(
            f"{where}There is no {what} {name!r}.",
            f"Did you mean {near[0]}?" if near else f"The {what}s are: {', '.join(known)}.",
        )


def refuse(text: str, name: str, remedy: str) -> InputError:
    return InputError(f"{name}: {text!r} cannot be used.", remedy)


def parse_text(text: str, name: str) -> str:
    return text


def parse_switch(text: str, name: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise refuse(text, name, "Give true or false.")
    return text.lower() in ("true", "yes", "1")


def one_of(*choices: str) -> Parser:
    def parse(text: str, name: str) -> str:
        if text.lower() not in choices:
            raise refuse(text, name, f"Give {' or '.join(choices)}.")
        return text.lower()

    return parse


def as_typed(check: Parser) -> Parser:
    """Keeps the text, once `check` has read it."""

    def parse(text: str, name: str) -> str:
        check(text, name)
        return text

    return parse


def built(kind: type[_Spec], given: Mapping[str, object]) -> _Spec:
    for keyword in given:
        check_name(keyword, declared(kind), "option")
    return kind(**parsed(kind, given))

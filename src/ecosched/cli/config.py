"""`config`."""

import os
import sys
from dataclasses import asdict

import click

from ecosched import config as settings
from ecosched.cli import console
from ecosched.cli.console import client, print_json
from ecosched.errors import InputError
from ecosched.reports.render.terminal import harmless


def _print(as_json: bool, only: str | None = None, changed: str | None = None) -> None:
    path = client().session().home.config
    values = asdict(settings.load(path))
    values |= {key: "(hidden)" for key in settings.SECRETS if values[key]}
    if as_json or click.get_current_context().obj:
        print_json({only: values[only]} if only else {"path": str(path), **values})
    elif only:
        click.echo("" if values[only] is None else harmless(str(values[only])))
    else:
        click.echo(f"# {harmless(str(path))}")
        for key, value in values.items():
            if changed in (None, key):
                click.echo(harmless(f"{key} = {'(not set)' if value is None else value}"))
        if region := os.environ.get("ECOSCHED_REGION"):
            click.echo(harmless(f"# ECOSCHED_REGION={region} overrides region and intensity"))


@click.group(invoke_without_command=True)
@console.as_json
@click.pass_context
def config(context: click.Context, as_json: bool) -> None:
    """Show or change the settings.

    \b
    Example:
      ecosched config set region DE
    """
    console.session(needs_queue=False)
    context.obj = as_json
    if not context.invoked_subcommand:
        _print(as_json)


@config.command("get")
@click.argument("key")
@console.as_json
def get_setting(key: str, as_json: bool) -> None:
    """Print one setting.

    \b
    Example:
      ecosched config get region
    """
    settings.check_key(key)
    _print(as_json, key)


def _ask_for(key: str) -> str:
    """So that it stays out of the shell's history."""
    if sys.stdin and sys.stdin.isatty():
        return str(click.prompt(key, hide_input=True, err=True))
    if not (text := sys.stdin.readline().rstrip("\r\n") if sys.stdin else ""):
        raise InputError(f"No {key} was given.", "Type it when asked, or pipe it in.")
    return text


@config.command("set")
@click.argument("key")
@click.argument("value", required=False)
@console.as_json
def set_setting(key: str, value: str | None, as_json: bool) -> None:
    """Check a setting and store it. Leave out a key or password to be asked for it.

    \b
    Example:
      ecosched config set region DE
    """
    from ecosched.api.setup import change_setting

    settings.check_key(key)
    if value is None and key not in settings.SECRETS:
        raise click.UsageError("Missing argument 'VALUE'.")
    notes = change_setting(client().session(), key, _ask_for(key) if value is None else value)
    _print(as_json, changed=key)
    console.warn([], notes)


@config.command("unset")
@click.argument("key")
@console.as_json
def unset_setting(key: str, as_json: bool) -> None:
    """Return a setting to its default.

    \b
    Example:
      ecosched config unset pue
    """
    settings.save(client().session().home.config, key, None)
    _print(as_json, changed=key)

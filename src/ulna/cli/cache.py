"""`ulna cache`."""

import click

from ulna.cli.options import json_option
from ulna.cli.terminal import in_bytes, print_json, say, table
from ulna.native import cache


@click.group("cache", invoke_without_command=True, short_help="Show or clear the cache of compiled code.")
@json_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show the cache of compiled code. The variable ULNA_CACHE moves it."""
    if context.invoked_subcommand is None:
        context.invoke(show, as_json=as_json)


@command.command()
@json_option
def show(as_json: bool) -> None:
    """Show the cache's folder and size."""
    entries, size = cache.usage()
    if as_json:
        print_json({"folder": str(cache.folder()), "entries": entries, "bytes": size})
    else:
        table(["", ""], [("Folder", cache.folder()), ("Entries", f"{entries:,}"), ("Size", in_bytes(size))])


@command.command()
def clear() -> None:
    """Remove all compiled code. Each model compiles again at its next load."""
    entries, size = cache.usage()
    cache.clear()
    say(f"Removed {entries:,} entries ({in_bytes(size)}) from {cache.folder()}")

"""`ulna export`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ulna.cli.options import FILE, Loader, load_options
from ulna.cli.terminal import say, table
from ulna.explain.units import in_bytes
from ulna.export import default_name, export_c
from ulna.export.targets import PROCESSORS, choose_target

_OPTIONS = ("shapes", "rounding", "optimize", "limits")
_PARAMETERS = {"model", "signature", "folder", "target", "cpu", "name", *_OPTIONS}


class _Export(click.Command):
    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        """Of the flags for loading, the help shows only those that mean something to an exported model."""
        for parameter in self.params:
            if isinstance(parameter, click.Option) and parameter.name not in _PARAMETERS:
                parameter.hidden = True
        return super().get_params(ctx)


@click.command("export", cls=_Export, short_help="Write a model as an object file and a header for C.")
@load_options
@click.option("-o", "--output", "folder", type=FILE, required=True, metavar="DIR", help="The folder to write to.")
@click.option("--target", metavar="NAME", help=f"One of {', '.join(PROCESSORS)}.  [default: this machine]")
@click.option("--cpu", metavar="NAME", help="A processor, such as cortex-a76.  [default: any of the target's]")
@click.option("--name", metavar="NAME", help="Starts the files' and the functions' names.  [default: the model's]")
def command(loader: Loader, folder: Path, target: str | None, cpu: str | None, name: str | None) -> None:
    """Write MODEL as NAME.o, NAME.h and main.c, which need no runtime. Build a program from them with:

    \b
        aarch64-linux-gnu-gcc -static -pthread DIR/*.c DIR/*.o -lm -o run
    """
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name not in _PARAMETERS and source == click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.opts[0]} does not apply to an export")
    chosen = choose_target(target, cpu)
    options: dict[str, Any] = {key: value for key, value in loader.options().items() if key in _OPTIONS}
    name = default_name(loader.model) if name is None else name
    paths = export_c(loader.source, folder, target=chosen.system, cpu=chosen.cpu, name=name, **options)
    say(f"Exported for {chosen.cpu} on {chosen.system}")
    table(["", ">"], [(path, in_bytes(path.stat().st_size)) for path in paths])

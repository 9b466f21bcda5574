"""`ulna devices`."""

import dataclasses

import click

import ulna
from ulna.cli import options
from ulna.cli.terminal import print_json, table
from ulna.explain.units import in_bytes


@click.command("devices", short_help="List the OpenCL devices.")
@options.json_option
def command(as_json: bool) -> None:
    """List the OpenCL devices that --device chooses among."""
    devices = ulna.devices()
    if as_json:
        print_json([dataclasses.asdict(device) for device in devices])
        return
    rows = [(d.index, d.name, d.kind, in_bytes(d.memory), d.compute_units, d.platform) for d in devices]
    table([">number", "name", "kind", ">memory", ">compute units", "platform"], rows)

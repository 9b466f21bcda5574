"""The MODEL argument, and the flags that stand for the options of `ulna.load`."""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import click

from ulna.api import Model, load
from ulna.cli.options import Parsed, grouped, parse_sizes
from ulna.cli.terminal import progress_bar
from ulna.errors import InputError
from ulna.importers.files import ModelFile, open_model, read_model
from ulna.importers.source import Source
from ulna.ir.limits import Limits
from ulna.runtime.options import Options
from ulna.runtime.prepare import Recipe

_DEFAULT_BACKENDS = "cpu,reference"
_LIMIT_NAMES = [field.name for field in dataclasses.fields(Limits)]
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


@dataclasses.dataclass(frozen=True)
class Loader:
    """The model that the user named, and how to load it."""

    model: str
    backends: Sequence[str] = (_DEFAULT_BACKENDS,)
    threads: int | None = None
    rounding: Literal["even", "away"] = "even"
    shapes: Sequence[tuple[str | None, tuple[int, ...]]] = ()
    signature: str | None = None
    no_optimize: bool = False
    seed: int | None = None
    limits: Sequence[tuple[str, int]] = ()
    device: str | None = None
    half_precision: bool = False

    def __post_init__(self) -> None:
        if self.half_precision and "opencl" not in self.backend_names:
            warnings.warn("--half-precision does nothing without --backends opencl,cpu", stacklevel=1)

    @property
    def backend_names(self) -> list[str]:
        return [name.strip() for given in self.backends for name in given.split(",")]

    @functools.cached_property
    def file(self) -> ModelFile:
        return read_model(self.model)

    @functools.cached_property
    def source(self) -> Source:
        return open_model(self.file, self.signature)

    def options(self) -> dict[str, Any]:
        """The keyword arguments for `load`."""
        names = [info.name for info in self.source.inputs]
        if len(names) != 1 and any(name is None for name, _ in self.shapes):
            raise InputError(f"--shape needs the form NAME=1,3,224,224, since the model's inputs are {names}")
        return {
            "backends": self.backend_names,
            "threads": self.threads,
            "rounding": self.rounding,
            "shapes": {name or names[0]: shape for name, shape in self.shapes},
            "signature": self.signature,
            "optimize": not self.no_optimize,
            "seed": self.seed,
            "limits": Limits(**dict(self.limits)),
            "device": int(self.device) if self.device and self.device.isdecimal() else self.device,
            "half_precision": self.half_precision,
        }

    def recipe(self) -> Recipe:
        """What `load` would compile, for commands that only look."""
        return Options(**self.options()).recipe(self.source)

    def load(self, **changes: Any) -> Model:
        with progress_bar("Compiling") as progress:
            return load(self.source, **self.options() | changes, progress=progress)


def _named_shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    return name or None, parse_sizes(sizes)


def _limit(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\w+)=(\d+)([kmgt]?)(i?b)?", text.lower())
    if not match or match[1] not in _LIMIT_NAMES:
        raise ValueError(text)
    return match[1], int(match[2]) * _UNITS[match[3]]


_MODEL_FLAGS = (
    click.argument("model"),
    click.option(
        "--rounding",
        type=click.Choice(["even", "away"]),
        default="even",
        help="Round quantized ties to even like LiteRT, or away from zero like Arm NN.  [default: even]",
    ),
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        type=Parsed("[NAME=]N,N,...", _named_shape, "1,3,224,224 or x=1,3,224,224"),
        help="Fix an input's shape. Repeat it for several inputs.",
    ),
    click.option("--signature", metavar="NAME", help="Which of a TFLite model's signatures to use."),
    click.option("--no-optimize", is_flag=True, help="Turn rewrites and fusions off."),
    click.option(
        "--limit",
        "limits",
        multiple=True,
        type=Parsed("NAME=N", _limit, f"memory=8G, with one of the names {', '.join(_LIMIT_NAMES)}"),
        help=f"Change one of the limits: {', '.join(_LIMIT_NAMES)}.",
    ),
)
_RUNNING_FLAGS = (
    click.option(
        "--backends",
        multiple=True,
        default=[_DEFAULT_BACKENDS],
        metavar="NAME,...",
        help=f"Each node goes to the first of these that accepts it.  [default: {_DEFAULT_BACKENDS}]",
    ),
    click.option("--threads", type=click.IntRange(1), metavar="N", help="Threads for one run.  [default: every core]"),
    click.option("--seed", type=click.IntRange(0), metavar="N", help="Make random operators repeatable."),
    click.option("--device", metavar="N|NAME", help="The OpenCL device: a number, a part of a name, or gpu."),
    click.option("--half-precision", is_flag=True, help="Let the OpenCL backend keep float tensors in 16 bits."),
)

load_options = grouped("loader", Loader, *_MODEL_FLAGS, *_RUNNING_FLAGS)
model_options = grouped("loader", Loader, *_MODEL_FLAGS)  # for a model that will not run in this process

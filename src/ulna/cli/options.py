"""Arguments and flags that several commands share. Each group reaches a command as one object."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias

import click
from numpy.typing import NDArray

from ulna.api import Model, checked_shapes, load
from ulna.backends.protocol import Settings
from ulna.batch.feeds import InputFile, Preprocessing, read_feed, sample_inputs
from ulna.cli.terminal import progress_bar
from ulna.errors import InputError
from ulna.importers.files import ModelFile, open_model, read_model
from ulna.importers.source import Request, Source
from ulna.ir.limits import Limits
from ulna.native.cores import usable_cores
from ulna.runtime.placement import open_backends
from ulna.runtime.prepare import Recipe

Command: TypeAlias = Callable[..., Any]
Decorator: TypeAlias = Callable[[Command], Command]

FILE = click.Path(path_type=Path, readable=False)
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


class Parsed(click.ParamType):
    """A value that `parse` reads, or refuses with `ValueError`. `example` shows the user a good one."""

    def __init__(self, name: str, parse: Callable[[str], Any], example: str) -> None:
        self.name, self._parse, self._example = name, parse, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError:
            self.fail(f"{value!r} is not like {self._example}", param, ctx)


def _sizes(text: str) -> tuple[int, ...]:
    bare = text.strip("[]() ")
    return tuple(int(size) for size in re.split("[,x]", bare)) if bare else ()


def _named_shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    return name or None, _sizes(sizes)


def _width_and_height(text: str) -> tuple[int, int]:
    width, height = _sizes(text)
    return width, height


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(float(number) for number in text.strip("[]() ").split(","))


def _limit(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\w+)=(\d+)([kmgt]?)(i?b)?", text.lower())
    if not match or match[1] not in _LIMIT_NAMES:
        raise ValueError(text)
    return match[1], int(match[2]) * _UNITS[match[3]]


_LIMIT_NAMES = [field.name for field in dataclasses.fields(Limits)]


def grouped(keyword: str, group: Any, *parameters: Decorator) -> Decorator:
    """Adds the parameters to a command, and passes their values as one `group`, a dataclass with a field for each."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**values: Any) -> Any:
            fields = {field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            return command(**values, **{keyword: group(**fields)})

        decorated: Command = call
        for parameter in reversed(parameters):
            decorated = parameter(decorated)
        return decorated

    return decorate


@dataclasses.dataclass(frozen=True)
class Loader:
    """The model that the user named, and how to load it."""

    model: str
    backends: Sequence[str]
    threads: int | None
    rounding: Literal["even", "away"]
    shapes: Sequence[tuple[str | None, tuple[int, ...]]]
    signature: str | None
    optimize: bool
    seed: int | None
    limits: Sequence[tuple[str, int]]
    device: str | None
    half_precision: bool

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
            "backends": [name.strip() for given in self.backends for name in given.split(",")],
            "threads": self.threads,
            "rounding": self.rounding,
            "shapes": {name or names[0]: shape for name, shape in self.shapes},
            "signature": self.signature,
            "optimize": self.optimize,
            "seed": self.seed,
            "limits": Limits(**dict(self.limits)),
            "device": int(self.device) if self.device and self.device.isdecimal() else self.device,
            "half_precision": self.half_precision,
        }

    def recipe(self) -> Recipe:
        """What `load` would compile, for commands that only look."""
        options = self.options()
        shapes = checked_shapes(self.source.inputs, options["shapes"])
        request = Request(self.rounding, options["limits"], self.seed, shapes)
        settings = Settings(self.threads or usable_cores(), self.optimize, request.limits)
        settings = dataclasses.replace(settings, device=options["device"], half_precision=self.half_precision)
        return Recipe(self.source, request, open_backends(options["backends"], settings), settings)

    def load(self, **changes: Any) -> Model:
        with progress_bar("Compiling") as progress:
            return load(self.source, **self.options() | changes, progress=progress)


load_options = grouped(
    "loader",
    Loader,
    click.argument("model"),
    click.option(
        "--backends",
        multiple=True,
        default=["cpu,reference"],
        metavar="NAME,...",
        help="Each node goes to the first of these that accepts it.  [default: cpu,reference]",
    ),
    click.option("--threads", type=click.IntRange(1), metavar="N", help="Threads for one run.  [default: every core]"),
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
    click.option("--no-optimize", "optimize", flag_value=False, default=True, help="Turn rewrites and fusions off."),
    click.option("--seed", type=click.IntRange(0), metavar="N", help="Make random operators repeatable."),
    click.option(
        "--limit",
        "limits",
        multiple=True,
        type=Parsed("NAME=N", _limit, f"memory=8G, with one of the names {', '.join(_LIMIT_NAMES)}"),
        help=f"Change one of the limits: {', '.join(_LIMIT_NAMES)}.",
    ),
    click.option("--device", metavar="N|NAME", help="The OpenCL device, by its number or a part of its name."),
    click.option("--half-precision", is_flag=True, help="Let the OpenCL backend keep float tensors in 16 bits."),
)

_PER_CHANNEL = Parsed("N[,N,N]", _numbers, "127.5 or 123.7,116.3,103.5")

preprocessing_options = grouped(
    "preprocessing",
    Preprocessing,
    click.option("--mean", type=_PER_CHANNEL, help="Subtract this from a picture's pixels, which run from 0 to 255."),
    click.option("--std", type=_PER_CHANNEL, help="Then divide by this."),
    click.option("--letterbox", is_flag=True, help="Keep a picture's proportions, between grey bars."),
    click.option("--bgr", is_flag=True, help="Put a picture's blue channel first."),
    click.option(
        "--size",
        type=Parsed("WxH", _width_and_height, "640x480"),
        help="Resize pictures to this, where the model leaves it free.",
    ),
    click.option("--quantize", is_flag=True, help="Quantize a float array for a quantized input."),
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def split_input(argument: str) -> tuple[Path, str | None]:
    """The path and the input's name in `PATH` or `NAME=PATH`. A path may itself hold an equals sign."""
    name, equals, path = argument.partition("=")
    return (Path(path), name) if equals and not os.path.exists(argument) else (Path(argument), None)


def read_inputs(arguments: Sequence[str]) -> list[InputFile]:
    return [InputFile.read(*split_input(argument)) for argument in arguments]


@contextmanager
def given_or_random(model: Model, given: Sequence[InputFile], how: Preprocessing) -> Iterator[dict[str, NDArray]]:
    """The inputs in the files, or else random ones. If those fail within the block, the error says what to do."""
    try:
        yield read_feed(model, given, how).arrays if given else sample_inputs(model)
    except InputError as error:
        advice = "" if given else "\nThese inputs were made up. Choose their sizes with --shape, or give real ones."
        raise InputError(f"{error}{advice}") from None

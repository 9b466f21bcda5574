"""Loads or plans a model for another instruction set than this processor's best."""

from ulna.api import Model
from ulna.backends.cpu.executable import CpuExecutable
from ulna.backends.protocol import Settings
from ulna.importers.source import Request
from ulna.runtime.placement import open_backends
from ulna.runtime.prepare import Recipe, plan_program


def _recipe(source, isa):
    settings = Settings(threads=2, isa=isa)
    return Recipe(source, Request(), open_backends(["cpu", "reference"], settings), settings)


def load_for(source, isa):
    return Model(_recipe(source, isa))


def executables(source, isa):
    """Not yet compiled, so the instruction set may be one that this processor lacks."""
    recipe = _recipe(source, isa)
    return [one for one in plan_program(recipe, recipe.request).executables() if isinstance(one, CpuExecutable)]

"""Fills the cache of compiled code ahead of time. Nothing is mapped or run, so it serves other processors too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ulna.backends.cpu.executable import CpuExecutable
from ulna.errors import UlnaError
from ulna.ir.sizes import NeedsShapes
from ulna.native import cache
from ulna.ops.emitter import NeedsValues
from ulna.runtime.placement import open_backends
from ulna.runtime.prepare import Recipe, check_supported, plan_program


def warm_cache(recipe: Recipe, isa: str | None, progress: Callable[[int, int], None]) -> int | None:
    """The number of kernels that were compiled, or None if the recipe says too little about the inputs."""
    compiled = 0

    def count(done: int, total: int) -> None:
        nonlocal compiled
        compiled += 1
        progress(done, total)

    check_supported(recipe)
    settings = replace(recipe.settings, isa=isa, progress=count)
    backends = open_backends([backend.name for backend in recipe.backends], settings)
    try:
        program = plan_program(replace(recipe, backends=backends, settings=settings), recipe.request)
    except NeedsShapes:
        return None
    except NeedsValues as need:
        raise UlnaError(
            f"the model's code depends on the values of {sorted(need.names)}; run it to fill the cache"
        ) from None
    for executable in program.executables():
        if isinstance(executable, CpuExecutable):
            executable.images()
            stored = compiled
            executable.images()  # The cache keeps quiet when it cannot write, and then this compiles again.
            if compiled > stored:
                raise UlnaError(f"cannot store code in {cache.folder()}; it must be yours, and writable by you alone")
    return compiled

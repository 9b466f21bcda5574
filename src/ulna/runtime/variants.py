"""The programs of one model.

Most models have one, which serves every input size. A model whose structure depends on an input's shape or value
gets one for each shape or value that it meets, in a bounded cache. So does a shape that breaks a guard.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ulna.errors import InputError, ModelError, UnsupportedError
from ulna.ir.sizes import GuardFailed, NeedsShapes
from ulna.ops.emitter import NeedsValues
from ulna.runtime.prepare import Recipe, check_supported, compile_program
from ulna.runtime.program import Outs, Program, ProgramRunner, Trace

_KEPT_VARIANTS = 16


class Variant:
    """A program, and its runners that no thread is using."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.initial_state = [state.initial for state in program.graph.state]
        self._idle: list[ProgramRunner] = []

    def checked_state(self, state: list[NDArray] | None) -> list[NDArray]:
        """A state that another variant left may have other shapes, which native code must never be handed."""
        if state and any(array.shape != initial.shape for array, initial in zip(state, self.initial_state)):
            raise InputError("the context holds the state of inputs with other shapes; reset the context first")
        return state or self.initial_state

    def run(self, sources: Sequence[NDArray], out: Outs, trace: Trace) -> list[NDArray]:
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = ProgramRunner(self.program)
        try:
            return runner.run(sources, out, trace)
        finally:
            self._idle.append(runner)


class Variants:
    def __init__(self, recipe: Recipe) -> None:
        check_supported(recipe)
        self.recipe = recipe
        self.general: Variant | None = None
        self._names = [info.name for info in recipe.source.inputs]
        self._by_shape = False
        self._by_value: frozenset[str] = frozenset()
        self._special: OrderedDict[tuple, Variant] = OrderedDict()
        self._lock = threading.Lock()
        try:
            self.general = Variant(compile_program(recipe, recipe.request))
        except NeedsShapes as need:
            if all(self._is_fixed(index) for index in range(len(self._names))):
                raise _unsupported(need) from None
            self._by_shape = True
        except NeedsValues as need:
            self._by_value = need.names

    def _is_fixed(self, index: int) -> bool:
        shape = self.recipe.request.shapes.get(self._names[index], self.recipe.source.inputs[index].shape)
        return shape is not None and all(isinstance(size, int) for size in shape)

    def run(
        self, inputs: list[NDArray], state: list[NDArray] | None = None, out: Outs = None, trace: Trace = None
    ) -> list[NDArray]:
        """The outputs, followed by the next state. Without a state, the run starts from the initial one."""
        try:
            try:
                variant = self.general or self.select(inputs, self._by_shape)
                return variant.run(inputs + variant.checked_state(state), out, trace)
            except GuardFailed:
                variant = self.select(inputs, by_shape=True)
                return variant.run(inputs + variant.checked_state(state), out, trace)
        except (GuardFailed, ModelError) as error:
            given = ", ".join(f"{name!r} of shape {list(array.shape)}" for name, array in zip(self._names, inputs))
            raise InputError(f"the model cannot run on {given or 'no inputs'}: {error}") from None
        except MemoryError:
            raise InputError("there is not enough memory to run the model on these inputs") from None

    def select(self, inputs: Sequence[NDArray], by_shape: bool) -> Variant:
        """The variant for these inputs, which is compiled if it is new."""
        with self._lock:
            while True:
                try:
                    return self._special_variant(dict(zip(self._names, inputs)), by_shape)
                except NeedsShapes as need:
                    if by_shape:
                        raise _unsupported(need) from None
                    by_shape = self._by_shape = True
                except NeedsValues as need:
                    if need.names <= self._by_value:
                        raise _unsupported(need) from None
                    self._by_value |= need.names

    def _special_variant(self, inputs: dict[str, NDArray], by_shape: bool) -> Variant:
        shapes = {name: array.shape for name, array in inputs.items() if by_shape or name in self._by_value}
        key = (*shapes.items(), *((name, inputs[name].tobytes()) for name in sorted(self._by_value)))
        if key not in self._special:
            request = self.recipe.request
            values = {name: np.array(inputs[name], order="C") for name in self._by_value}
            request = replace(request, shapes={**request.shapes, **shapes}, values=values)
            self._special[key] = Variant(compile_program(self.recipe, request))
            if len(self._special) > _KEPT_VARIANTS:
                self._special.popitem(last=False)
        self._special.move_to_end(key)
        return self._special[key]


def _unsupported(need: Exception) -> UnsupportedError:
    return UnsupportedError(f"the graph's structure depends on data that is computed while it runs ({need})")

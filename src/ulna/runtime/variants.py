"""The programs of one model.

Most models have one, which serves every input size. A model whose structure depends on an input's shape or value
gets one for each shape or value that it meets, in a bounded cache. So does a shape that breaks a guard.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ulna.backends.protocol import Bound, Closed, Trace
from ulna.errors import InputError, ModelError, UnsupportedError
from ulna.ir.sizes import GuardFailed, NeedsShapes, Sizes
from ulna.ops.emitter import NeedsValues
from ulna.runtime.forks import loading, repair_after_fork
from ulna.runtime.prepare import Recipe, check_memory, check_supported, compile_program
from ulna.runtime.program import Outs, Program, ProgramRunner

_KEPT_VARIANTS = 16


class Variant:
    """A program, and the state that its runs start from."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.initial_state = [state.initial for state in program.graph.state]
        self._affordable: weakref.WeakSet[Sizes] = weakref.WeakSet()

    def checked_state(self, state: list[NDArray] | None) -> list[NDArray]:
        """A state that another variant left may have other shapes, which native code must never be handed."""
        if state and not self.takes(state):
            raise InputError("the context holds the state of inputs with other shapes; reset the context first")
        return state or self.initial_state

    def check_memory(self, sources: Sequence[NDArray]) -> None:
        """For each new shape. Fixed shapes were checked at loading, and a backend checks a program of one stage."""
        program = self.program
        if program.has_free_inputs and len(program.stages) > 1:
            sizes = program.sizes_for([array.shape for array in sources])
            if sizes not in self._affordable:
                check_memory(program, sizes)
                self._affordable.add(sizes)

    def takes(self, state: list[NDArray]) -> bool:
        return [(x.shape, x.dtype) for x in state] == [(x.shape, x.dtype) for x in self.initial_state]


class Shortcut:
    """What the last run found out: inputs of the same names, shapes and types can go straight to `run`.

    Where the backend stages all arrays, `start` is set, and so are the attributes after it.
    """

    def __init__(self, variant: Variant, bound: Bound, inputs: Sequence[NDArray]) -> None:
        graph, staging = variant.program.graph, bound.staging()
        self.run, self.initial_state = bound.run, variant.initial_state
        self.inputs = [(name, array.shape, array.dtype) for name, array in zip(graph.inputs, inputs)]
        self.start = staging.start if staging else None
        if staging:
            self.fail = staging.fail
            self.staged_inputs = [(*kind, staged) for kind, staged in zip(self.inputs, staging.inputs)]
            self.copiers = [(name, staged.copy) for name, staged in zip(graph.outputs, staging.outputs)]
            is_one_to_one = len(graph.inputs) == len(graph.outputs) == 1
            self.one_to_one = (*self.staged_inputs[0], *self.copiers[0]) if is_one_to_one else None


class Workspace:
    """Working memory for each variant. One thread uses it at a time."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.runners: weakref.WeakKeyDictionary[Variant, ProgramRunner] = weakref.WeakKeyDictionary()
        self.shortcut: Shortcut | None = None


class Variants:
    """`general` serves every input that passes its guards. It is None if the graph cannot be built so."""

    def __init__(self, recipe: Recipe) -> None:
        check_supported(recipe)
        self._recipe: Recipe | None = recipe
        self.general: Variant | None = None
        self._names = [info.name for info in recipe.source.inputs]
        self._by_shape = False
        self._by_value: frozenset[str] = frozenset()
        self._special: OrderedDict[tuple, Variant] = OrderedDict()
        self._workspaces: weakref.WeakValueDictionary[int, Workspace] = weakref.WeakValueDictionary()
        self._spare: list[Workspace] = []
        self.after_fork()
        repair_after_fork(self)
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

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    @property
    def recipe(self) -> Recipe:
        """Raises `Closed`."""
        if (recipe := self._recipe) is None:
            raise Closed
        return recipe

    def check_open(self) -> None:
        if self._recipe is None:
            raise Closed

    def close(self) -> None:
        """Lets go of everything. A run that is under way holds what it uses, and stops after its current kernel."""
        variants = [self.general, *list(self._special.values())]
        self._recipe, self.general, self._special = None, None, OrderedDict()
        for variant in filter(None, variants):
            variant.program.cancel()
        for reference in self._workspaces.valuerefs():  # a copy, since other threads may be adding some
            if workspace := reference():
                workspace.clear()

    def workspace(self) -> Workspace:
        workspace = Workspace()
        self._workspaces[id(workspace)] = workspace
        return workspace

    def run(
        self,
        inputs: list[NDArray],
        state: list[NDArray] | None = None,
        out: Outs = None,
        trace: Trace | None = None,
        workspace: Workspace | None = None,
    ) -> list[NDArray]:
        """The outputs, followed by the next state. Without a state, the run starts from the initial one."""
        if workspace is None:
            return self._run_in_spare_memory(inputs, state, out, trace)
        try:
            try:
                variant = self.general or self.select(inputs, self._by_shape)
                return self._run(variant, workspace, inputs, state, out, trace)
            except GuardFailed:
                return self._run(self.select(inputs, by_shape=True), workspace, inputs, state, out, trace)
        except (GuardFailed, ModelError) as error:
            given = ", ".join(f"{name!r} of shape {list(array.shape)}" for name, array in zip(self._names, inputs))
            raise InputError(f"the model cannot run on {given or 'no inputs'}: {error}") from None
        except MemoryError:
            raise InputError("there is not enough memory to run the model on these inputs") from None
        except RecursionError:
            raise InputError("the model is nested too deeply to run on these inputs") from None
        finally:
            if self._recipe is None:
                workspace.clear()

    def _run_in_spare_memory(
        self, inputs: list[NDArray], state: list[NDArray] | None, out: Outs, trace: Trace | None
    ) -> list[NDArray]:
        try:
            workspace = self._spare.pop()
        except IndexError:
            workspace = self.workspace()
        try:
            return self.run(inputs, state, out, trace, workspace)
        finally:
            self._spare.append(workspace)

    def _run(
        self,
        variant: Variant,
        workspace: Workspace,
        inputs: list[NDArray],
        state: list[NDArray] | None,
        out: Outs,
        trace: Trace | None,
    ) -> list[NDArray]:
        sources = inputs + variant.checked_state(state)
        variant.check_memory(sources)
        workspace.shortcut = None
        if (runner := workspace.runners.get(variant)) is None:
            runner = workspace.runners[variant] = ProgramRunner(variant.program)
        results = runner.run(sources, out, trace)
        # The shortcut checks neither the inputs' values nor the state.
        is_repeatable = not self._by_value and variant.takes(results[len(variant.program.graph.outputs) :])
        if is_repeatable and (bound := runner.bind(sources)):
            workspace.shortcut = Shortcut(variant, bound, inputs)
        return results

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
        special, recipe = self._special, self.recipe  # `close` may replace both at any time.
        if key not in special:
            values = {name: np.array(inputs[name], order="C") for name in self._by_value}
            request = replace(recipe.request, shapes={**recipe.request.shapes, **shapes}, values=values)
            with loading():
                special[key] = Variant(compile_program(recipe, request))
            if len(special) > _KEPT_VARIANTS:
                special.popitem(last=False)
        special.move_to_end(key)
        self.check_open()
        return special[key]


def _unsupported(need: Exception) -> UnsupportedError:
    return UnsupportedError(f"the graph's structure depends on data that is computed while it runs ({need})")

"""An operator that the user supplies as a Python function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ulna.errors import InputError
from ulna.ir.op import Op, Types
from ulna.ir.sizes import Dim
from ulna.ir.types import TensorType


@dataclass(frozen=True, eq=False)
class UserFunction:
    """Called as `function(*arrays, **attributes)`. It returns one array, or a tuple or list of them."""

    name: str
    function: Callable[..., Any]
    attributes: Mapping[str, Any]

    holds_no_sizes: ClassVar[bool] = True


@dataclass(frozen=True)
class Custom(Op):
    """Calls a user's function on read-only arrays, and holds what it returns to the types that the model declares.

    `symbols` are the sizes in `results` that only the call reveals.
    """

    user: UserFunction
    results: tuple[TensorType, ...]
    symbols: tuple[Dim, ...] = ()

    is_pure: ClassVar[bool] = False

    @property
    def title(self) -> str:
        return self.user.name

    @property
    def measured(self) -> tuple[Dim, ...]:
        return self.symbols

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.results

    def evaluate(self, types: Types, *inputs: NDArray) -> tuple[NDArray, ...]:
        what = f"the function for {self.user.name}"
        try:
            returned = self.user.function(*(np.broadcast_to(x, x.shape) for x in inputs), **self.user.attributes)
            arrays = tuple(map(np.array, returned if isinstance(returned, tuple | list) else [returned]))
        except Exception as error:
            raise InputError(f"{what} raised {type(error).__name__}: {error}") from error
        if len(arrays) != len(self.results):
            raise InputError(f"{what} returned {len(arrays)} arrays, but the model declares {len(self.results)}")
        for array, declared in zip(arrays, self.results):
            sizes_fit = all(isinstance(size, Dim) or size == found for size, found in zip(declared.shape, array.shape))
            if array.dtype != declared.dtype or array.ndim != declared.rank or not sizes_fit:
                raise InputError(f"{what} returned {array.dtype}{list(array.shape)}, but the model declares {declared}")
        return arrays

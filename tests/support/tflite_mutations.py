"""Damages small TFLite models, byte by byte or field by field, and tries what is left."""

import contextlib
import functools
import warnings

import numpy as np
from ai_edge_litert import schema_py_generated as schema

import ulna
from tests.support.tflite_cases import all_cases
from tests.support.tflite_models import pack
from tests.support.tflite_programs import all_programs

_INTEGERS = [0, 1, -1, 2, -2, 3, 4, 5, 7, 9, 17, 100, 127, 255, 2**15, 2**16 + 1, 2**31 - 1, -(2**31)]
_FLOATS = [0.0, -1.0, 1e-45, 1e-20, 1e20, 3e38, np.inf, -np.inf, np.nan]
_LIMITS = ulna.Limits(memory=1 << 24, iterations=1000, nodes=5000)


@functools.cache
def _originals():
    """The programs recur, since they are few and have the most structure."""
    return [(case, case.data) for case in all_cases()] + [(case, case.data) for case in all_programs()] * 8


def _pick(rng, items):
    return items[rng.integers(len(items))]


def _damage_bytes(rng, data):
    if rng.random() < 0.05:
        return data[: rng.integers(len(data))]
    damaged = bytearray(data)
    for place in rng.integers(len(data), size=rng.integers(1, 4)):
        damaged[place] = _pick(rng, [0, 1, 127, 128, 255, data[place] ^ 1 << rng.integers(8), rng.integers(256)])
    return bytes(damaged)


def _fields(table):
    """Each number or vector of numbers in a tree of schema objects, as (table, field's name)."""
    for name, value in vars(table).items():
        children = value if isinstance(value, list) else [value]
        if children and hasattr(children[0], "Pack"):
            for child in children:
                yield from _fields(child)
        elif isinstance(value, int | float | np.ndarray):
            yield table, name


def _damage_field(rng, table, name):
    value = getattr(table, name)
    if not isinstance(value, np.ndarray):
        choices = _FLOATS if isinstance(value, float) else _INTEGERS if rng.random() < 0.5 else range(-1, 24)
        return setattr(table, name, int(rng.integers(162)) if name == "builtinCode" else _pick(rng, choices))
    words = value.view(np.int32) if name == "data" and len(value) % 4 == 0 else value
    words, new = (
        words.copy(),
        np.array([_pick(rng, _FLOATS if value.dtype.kind == "f" else _INTEGERS)]).astype(words.dtype),
    )
    place, action = rng.integers(max(len(words), 1)), rng.random()
    if action < 0.15 or not len(words):
        words = np.insert(words, place, new if rng.random() < 0.5 else 1)
    elif action < 0.35:
        words = np.delete(words, place) if action < 0.3 else words[:0]
    else:
        words[place] = new[0]
    return setattr(table, name, words.view(value.dtype))


def _damage_fields(rng, data):
    while True:
        model = schema.ModelT.InitFromPackedBuf(data, 0)
        dull = ("debugMetadataIndex", "version", "offset", "size", "externalBuffer", "hasRank", "customOptionsFormat")
        fields = [(table, name) for table, name in _fields(model) if name not in dull and not name.startswith("large")]
        for _ in range(rng.integers(1, 3)):
            _damage_field(rng, *_pick(rng, fields))
        with contextlib.suppress(TypeError):  # The number does not fit its field.
            return pack(model)


def damaged_model(seed):
    """A case, and its file with damage."""
    rng = np.random.default_rng(seed)
    case, data = _pick(rng, _originals())
    return case, (_damage_bytes if seed % 3 == 0 else _damage_fields)(rng, data)


def try_damaged_model(seed, backends=("reference",)):
    """Returns "ran" or the name of the `UlnaError`. Any other exception is a fault."""
    case, data = damaged_model(seed)
    try:
        with warnings.catch_warnings(action="ignore"):
            model = ulna.load(data, backends=backends, limits=_LIMITS, threads=1)
            samples = [*case.inputs, *[np.ones(1)] * len(model.inputs)]
            if sum(np.prod(info.default_shape, dtype=float) for info in model.inputs) > 1e6:
                return "loaded"
            model.run(
                {
                    info.name: np.resize(x, info.default_shape).astype(info.dtype)
                    for info, x in zip(model.inputs, samples)
                }
            )
    except ulna.UlnaError as error:
        return type(error).__name__
    return "ran"

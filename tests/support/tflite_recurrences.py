"""Cases for TFLite's recurrent layers."""

import itertools

import numpy as np

from tests.support.tflite_models import (
    RELU,
    TANH,
    constant,
    given,
    like,
    options,
    result,
    variable,
)
from tests.support.tflite_samples import F32, I32, one, sample, weighted, wider


def _matrix(rng, kind, *shape):
    return weighted(rng, kind, (), shape, per_axis=False)[1]


def _vector(rng, size):
    return constant(rng.uniform(-1, 1, size).astype(F32))


def lstm_weights(rng, kind, x, units, coupled=False, peephole=False, width=None, normalized=False):
    """An LSTM's 17 weights and biases, its 2 states and its 4 normalization weights."""
    features, is_integer = x.value.shape[-1], bool(x.quantization)

    def gates(make, skipped=()):
        return [None if (coupled and not gate) else make() for gate in range(4) if gate not in skipped]

    def small(size):
        if is_integer:
            return constant(rng.integers(-32767, 32767, size).astype(np.int16), (2**-15, 0))
        return _matrix(rng, kind, size) if kind == "dynamic" and peephole and size else _vector(rng, size)

    def bias(size=units):
        if not is_integer:
            return _vector(rng, size)
        return constant(
            (rng.integers(-4000, 4000, size) * (4096 if normalized and size == units else 1)).astype(I32), (1e-4, 0)
        )

    weights = gates(lambda: _matrix(rng, kind, units, features)) + gates(
        lambda: _matrix(rng, kind, units, width or units)
    )
    weights += gates(lambda: small(units), [2]) if peephole else [None] * 3
    weights += gates(bias) + ([_matrix(rng, kind, width, units), bias(width)] if width else [None, None])
    norms = gates(lambda: small(units) if is_integer else _vector(rng, units)) if normalized else [None] * 4
    return weights, norms


def lstms(rng):
    forms = [{}, {"coupled": True, "peephole": True}, {"width": 4, "peephole": True}, {"normalized": True, "width": 5}]
    for kind, (number, form) in itertools.product(["float32", "dynamic", "q8"], enumerate(forms)):
        for name, shape in (("LSTM", (2, 7)), ("UNIDIRECTIONAL_SEQUENCE_LSTM", (3, 3, 7) if number % 2 else (2, 4, 7))):
            x = sample(rng, "float32" if kind == "dynamic" else kind, shape)
            weights, norms = lstm_weights(rng, kind, x, 6, **form)
            output = x.quantization and (2**-7, 2)
            states = [variable(x.value.dtype, (shape[0], form.get("width", 6)), output)]
            states.append(variable(np.int16, (shape[0], 6), (2**-12, 0)) if output else variable(F32, (shape[0], 6)))
            fields = {
                "fusedActivationFunction": TANH,
                "cellClip": [0, 0.6, 10, 0][number],
                "projClip": 0.3 * (number == 2),
            }
            table = (
                options("LSTM", **fields)
                if name == "LSTM"
                else options("UnidirectionalSequenceLSTM", timeMajor=number % 2, **fields)
            )
            scales = [result(np.int16, (2**-12, 0)) for _ in range(4)] + [result(np.int8, (2**-7, 2))] if output else ()
            # LiteRT's integer projection rounds twice, and lies up to 1.7 steps from the float answer (Ulna: 0.6).
            more = {"error": 0.04} if kind == "dynamic" else {"steps": 3 if "width" in form else 1}
            yield one(
                name,
                f"{kind}-{number}",
                [x, *weights, *states, *norms],
                result(x.value.dtype, output),
                table,
                scales,
                **more,
            )
    for merged in (False, True):
        x = sample(rng, F32, (3, 3, 5))
        forward, backward = (lstm_weights(rng, "float32", x, 4, peephole=merged)[0] for _ in range(2))
        extra = (
            [sample(rng, F32, (3, 3, 2)), *(_matrix(rng, "float32", 4, 2) for _ in range(8))] if merged else [None] * 9
        )
        inputs = [x, *forward, *backward, *(variable(F32, (3, 4)) for _ in range(4)), *extra]
        table = options(
            "BidirectionalSequenceLSTM", fusedActivationFunction=TANH, mergeOutputs=merged, timeMajor=merged
        )
        yield one("BIDIRECTIONAL_SEQUENCE_LSTM", merged, inputs, [result(F32) for _ in range(2 - merged)], table)
    for kind in ("float32", "dynamic"):
        x = sample(rng, F32, (2, 3, 7))
        weights = lstm_weights(rng, kind, x, 6)[0]
        weights[4:8] = [_vector(rng, 6) for _ in range(4)]
        weights[11].role = "input"  # a bias that is computed
        table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, diagonalRecurrentTensors=True)
        inputs, more = (
            [x, *weights, variable(F32, (2, 6)), variable(F32, (2, 6))],
            {"error": 0.04} if kind == "dynamic" else {},
        )
        yield one("UNIDIRECTIONAL_SEQUENCE_LSTM", f"{kind}-diagonal", inputs, result(F32), table, **more)
    yield from _basic_lstms(rng)


def _basic_lstms(rng):
    inputs = [
        sample(rng, F32, (2, 5)),
        variable(F32, (2, 3)),
        _matrix(rng, "float32", 12, 8),
        _vector(rng, 12),
        variable(F32, (2, 3)),
    ]
    table = options("LSTM", fusedActivationFunction=TANH, kernelType=1)
    yield one("LSTM", "basic", inputs, [result(F32) for _ in range(4)], table)
    unit, cell = (2**-7, 128), (2**-11, 0)  # the only scales that LiteRT's kernel takes
    x = given(sample(rng, "qu8", (2, 5)).value, unit)
    weights = constant(sample(rng, "qu8", (12, 8)).value, (2**-7, 131))
    bias = constant(rng.integers(-9000, 9000, 12).astype(I32), (2**-14, 0))
    # The last output is an input here, since LiteRT starts a uint8 variable at the integer 0, not at its zero point.
    inputs = [x, given(sample(rng, "qu8", (2, 3)).value, unit), weights, bias, variable(np.int16, (2, 3), cell)]
    outputs = [like(x), result(np.int16, cell), like(x), result(np.int16, (2**-12, 0))]
    yield one("LSTM", "basic-qu8", inputs, outputs, table)


def other_recurrences(rng):
    for kind in ("float32", "dynamic"):
        more = {"error": 0.04} if kind == "dynamic" else {}

        def layer(kind=kind):
            return [_matrix(rng, kind, 4, 5), _matrix(rng, kind, 4, 4), _vector(rng, 4), variable(F32, (2, 4))]

        yield one(
            "RNN",
            kind,
            [sample(rng, F32, (2, 5)), *layer()],
            result(F32),
            options("RNN", fusedActivationFunction=RELU),
            **more,
        )
        x, table = sample(rng, F32, (2, 3, 5)), options("SequenceRNN", fusedActivationFunction=TANH)
        yield one("UNIDIRECTIONAL_SEQUENCE_RNN", kind, [x, *layer()], result(F32), table, **more)
        table = options("BidirectionalSequenceRNN", fusedActivationFunction=TANH, mergeOutputs=True)
        yield one(
            "BIDIRECTIONAL_SEQUENCE_RNN", kind, [x, *layer(), *layer(), None, None, None], result(F32), table, **more
        )
        inputs = [
            sample(rng, F32, (2, 5)),
            _matrix(rng, kind, 6, 5),
            _matrix(rng, kind, 6, 4),
            _vector(rng, 3),
            variable(F32, (2, 24)),
        ]
        yield one("SVDF", kind, inputs, result(F32), options("SVDF", rank=2, fusedActivationFunction=RELU), **more)
    x, time_weights = sample(rng, "q8", (2, 5)), constant(rng.integers(-9000, 9000, (6, 4)).astype(np.int16), (1e-4, 0))
    bias = constant(rng.integers(-(10**7), 10**7, 3).astype(I32), (2e-8, 0))
    inputs = [x, _matrix(rng, "q8", 6, 5), time_weights, bias, variable(np.int16, (2, 24), (2e-4, 0))]
    yield one("SVDF", "q8", inputs, wider(x, 1), options("SVDF", rank=2, fusedActivationFunction=RELU))

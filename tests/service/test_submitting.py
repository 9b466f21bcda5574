import asyncio
import concurrent.futures
import sys

import numpy as np
import pytest

import ulna
from tests.service.serving_models import Gate, mirror
from tests.support.onnx_models import build


@pytest.fixture
def gate():
    gate = Gate(threads=1024, queue_size=2)  # With so many threads for one run, runs are made one at a time.
    yield gate
    gate.opened.set()
    gate.model.close()


def test_higher_priorities_start_first_and_equal_ones_in_order(gate):
    gate.hold()
    futures = [gate.model.submit([n], priority) for n, priority in enumerate(["low", "medium", "high"] * 2, 1)]
    gate.opened.set()
    assert [future.result()["y"][0] for future in futures] == [3, 6, 9, 12, 15, 18]
    assert gate.seen == [0, 3, 6, 2, 5, 1, 4]


def test_a_full_queue_holds_back_only_its_own_priority(gate):
    gate.hold()
    gate.model.submit([1]), gate.model.submit([2])
    with pytest.raises(ulna.UlnaError, match="queue is full"):
        gate.model.submit([3], timeout=0.01)
    gate.model.submit([4], "high", timeout=0)
    gate.opened.set()
    assert [future.result()["y"][0] for future in [gate.model.submit([n]) for n in range(20)]] == list(range(0, 60, 3))


def test_the_caller_may_reuse_its_buffer(gate):
    gate.hold()
    buffer = bytearray(np.float32([5]).tobytes())
    future = gate.model.submit(buffer)
    buffer[:] = bytes(4)
    gate.opened.set()
    assert future.result()["y"] == 15


def test_an_error_reaches_only_its_future(gate):
    gate.opened.set()
    failing, misshapen, good = (gate.model.submit(x) for x in ([-1], [[1]], [1]))
    assert "ValueError: negative" in str(failing.exception())
    assert isinstance(misshapen.exception(), ulna.InputError)
    assert good.result()["y"] == 3
    with pytest.raises(ulna.InputError, match="priority"):
        gate.model.submit([1], "urgent")


def test_a_cancelled_run_is_not_made(gate):
    gate.hold()
    assert gate.model.submit([1]).cancel()
    gate.opened.set()
    gate.model.submit([2]).result()
    assert gate.seen == [0, 2]


def test_closing_fails_what_is_waiting(gate):
    gate.hold()
    waiting = gate.model.submit([1])
    gate.model.close()
    assert "closed" in str(waiting.exception(0))


def test_a_with_block_waits_for_its_runs():
    with ulna.load(mirror()) as model:
        futures = [model.submit([[n] * 4]) for n in range(50)]
    assert [future.result(0)["doubled"][0, 0] for future in futures] == list(range(0, 100, 2))


def test_a_run_outlives_a_dropped_model():
    assert ulna.load(mirror()).submit([[1] * 4]).result()["doubled"].sum() == 8


def test_futures_can_be_awaited():
    async def serve(model):
        return await asyncio.gather(*(asyncio.wrap_future(model.submit([[n] * 4])) for n in range(5)))

    assert [outputs["doubled"][0, 0] for outputs in asyncio.run(serve(ulna.load(mirror())))] == [0, 2, 4, 6, 8]


def test_a_callback_that_exits_strands_no_run(gate):
    gate.hold().add_done_callback(lambda _: sys.exit())
    waiting = gate.model.submit([1])
    gate.opened.set()
    assert waiting.result(20)["y"] == 3
    assert gate.model.submit([2]).result(20)["y"] == 6


def test_a_signal_handler_may_close_a_model_in_the_middle_of_a_submit():
    model = ulna.load(mirror())
    model.submit([[1, 2, 3, 4]]).result()
    model._submissions.drain()
    with model._submissions._changed:  # as if `submit` were interrupted while it held the queue
        model.close()
    with pytest.raises(ulna.UlnaError, match="is closed"):
        model.submit([[1, 2, 3, 4]])


def test_a_cancelled_run_gives_up_its_place_in_the_queue(gate):
    gate.hold()
    first, _ = gate.model.submit([1]), gate.model.submit([2])
    first.cancel()
    last = gate.model.submit([3], timeout=0)
    assert concurrent.futures.wait([first], 0).done
    gate.opened.set()
    assert (last.result()["y"], gate.seen) == (9, [0, 2, 3])


def test_an_input_that_is_too_large_to_copy_fails_its_future():
    model = ulna.load(build("(float[m,n] x) => (float[m,n] y) { y = Neg(x) }"), backends=["reference"])
    error = model.submit(np.broadcast_to(np.float32(1), (1 << 30, 1 << 30))).exception()
    assert isinstance(error, ulna.InputError) and "past the limit" in str(error)


@pytest.mark.parametrize("option", [{"priority": "urgent"}, {"timeout": "1"}, {"timeout": float("nan")}])
def test_a_bad_option_is_refused_at_once(gate, option):
    with pytest.raises(ulna.InputError, match=next(iter(option))):
        gate.model.submit([1], **option)

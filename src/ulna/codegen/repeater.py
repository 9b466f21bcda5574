"""Turns a loop in native code, since a recurrent cell takes far less time than a call from Python.

    i32 repeat(i64 *words)

A turn has the leader run a job, and then copies its results to where the next turn or the caller wants them.
"""

from __future__ import annotations

import enum

from ulna.codegen.function import POINTER, Function
from ulna.codegen.isa import Isa
from ulna.codegen.kernel import Status
from ulna.codegen.values import Pointer, Type, Value


class Repeat(enum.IntEnum):
    """The words that describe a loop. The records of its copies follow them."""

    LEADER = 0  # address
    JOB = 1  # address
    MEMMOVE = 2  # address
    FLAG = 3  # address of a byte that is 0 after the last turn
    COPIES = 4
    MOST_TURNS = 5  # at least 1
    TURNS = 6  # counts them
    WORDS = 7


class Copy(enum.IntEnum):
    SOURCE = 0  # address
    TARGET = 1  # address
    BYTES = 2
    STEP = 3  # how far the target moves with each turn
    WORDS = 4


def repeater(isa: Isa) -> Function:
    f = Function("kernel", [POINTER], isa.index)
    words = Pointer(f.parameters[0], "i64")

    def number(at: Pointer) -> Value:
        return at.load().to(isa.index)

    def address(at: Pointer) -> Value:
        return at.to("ptr").load()

    for turn in f.loop(0, number(words + Repeat.MOST_TURNS)):
        status = f.call(address(words + Repeat.LEADER), Type("i32"), address(words + Repeat.JOB))
        with f.when(status.differs(Status.OK)):
            f.give_back(status)
        for index in f.loop(0, number(words + Repeat.COPIES)):
            copy = words + Repeat.WORDS + index * Copy.WORDS
            target = Pointer(address(copy + Copy.TARGET), "u8") + turn * number(copy + Copy.STEP)
            arguments = target.address, address(copy + Copy.SOURCE), number(copy + Copy.BYTES)
            f.call(address(words + Repeat.MEMMOVE), POINTER, *arguments)
        (words + Repeat.TURNS).store(turn + 1)
        with f.when(Pointer(address(words + Repeat.FLAG), "u8").load().equals(0)):
            f.give_back(Status.OK)
    return f

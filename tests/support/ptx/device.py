"""Schedules blocks, warps and the lanes of a warp that has branched apart."""

import itertools
import math

import numpy as np

from .instructions import WAIT, build
from .parser import parse
from .state import LANES, Block, Memory, PtxError, Warp

_AT_BARRIER = "at barrier"
_GLOBAL_BASE = 1 << 32  # so that a null or cut pointer is an error
_IDLE_ROUNDS = 100
_BOOL = np.dtype(bool)


class Interpreter:
    """A `Device` for the package's kernel check."""

    name = "the CPU (a PTX interpreter, running a DGX Spark's build)"
    sm = 121

    def __init__(self):
        self._programs = {}
        self.free_all()

    def upload(self, data):
        return self._global.place(data)

    def overwrite(self, address, data):
        self._global.write(address + np.arange(len(data)), np.frombuffer(data, np.uint8)[:, None])

    def download(self, address, size):
        return self._global.read(address + np.arange(size), 1).tobytes()

    def free_all(self):
        self._global = Memory("global", _GLOBAL_BASE)

    def run(self, ptx, launch):
        if (key := (ptx, launch.entry)) not in self._programs:
            self._programs[key] = _Program(parse(*key))
        program, parameters = self._programs[key], Memory("param")
        addresses = dict(zip(program.kernel.parameters, map(parameters.place, launch.arguments), strict=True))
        symbols = {name: np.full(32, at, np.uint64) for name, at in (program.kernel.symbols | addresses).items()}
        if math.prod(launch.block) % 32:
            raise PtxError("a block must be whole warps")
        for index in itertools.product(*map(range, launch.grid)):
            block = Block({"global": self._global, "param": parameters, "shared": Memory("shared")})
            block.memories["shared"].allocate(launch.shared_bytes)
            warps = [
                Warp(block, symbols | _special_registers(launch, index, first), program.kernel.local_bytes)
                for first in range(0, math.prod(launch.block), 32)
            ]
            with np.errstate(all="ignore"):
                _take_turns(block, [program.run(warp) for warp in warps])


def _special_registers(launch, block_index, first_thread):
    thread_index = np.unravel_index(first_thread + LANES, launch.block, order="F")
    vectors = {"tid": thread_index, "ntid": launch.block, "ctaid": block_index, "nctaid": launch.grid}
    values = {f"%{name}.{axis}": vector[i] for name, vector in vectors.items() for i, axis in enumerate("xyz")}
    return {name: np.full(32, value, np.uint32) for name, value in (values | {"%laneid": LANES}).items()}


def _take_turns(block, running):
    at_barrier, idle_rounds = [], 0
    while running:
        arrivals = block.arrivals
        stops = [(warp, next(warp, None)) for warp in running]
        at_barrier += [warp for warp, stop in stops if stop == _AT_BARRIER]
        running = [warp for warp, stop in stops if stop == WAIT]
        if not running:  # a warp that has returned counts as arrived
            running, at_barrier = at_barrier, []
        idle_rounds = idle_rounds + 1 if block.arrivals == arrivals else 0
        if running and idle_rounds > _IDLE_ROUNDS:
            raise PtxError("deadlock: every warp is waiting")


class _Program:
    def __init__(self, kernel):
        self.kernel = kernel
        self._steps = [None] * len(kernel.statements)  # each is built when it is first reached
        self._joins = set(kernel.labels.values())
        self._gathers = [".sync" in statement.opcode for statement in kernel.statements]

    def run(self, warp):
        """Yields whenever the warp waits. Lanes that are furthest behind go first, so that they join up again."""
        paths = {0: np.ones(32, bool)}
        while paths:
            if not (free := [at for at in paths if len(paths) == 1 or not self._gathers[at]]):
                raise PtxError("the lanes of a warp wait at different instructions")
            at = min(free)
            for target, lanes in (yield from self._follow(warp, at, paths.pop(at), is_alone=not paths)):
                if lanes.any():
                    paths[target] = paths[target] | lanes if target in paths else lanes

    def _follow(self, warp, at, lanes, is_alone):
        """Runs these lanes to a branch, or to where others may join them. Returns where they go on."""
        unguarded = None if lanes.all() else lanes
        while True:
            guard, opcode, operands = self.kernel.statements[at]
            warp.active, taken = unguarded, lanes
            if guard:
                warp.active = taken = lanes & (warp.get(guard.lstrip("!"), _BOOL) != guard.startswith("!"))
            if opcode in ("bra", "bra.uni"):
                return [(self.kernel.labels[operands[0]], taken), (at + 1, lanes & ~taken)]
            if opcode == "ret":
                return [(at + 1, lanes & ~taken)]
            if self._gathers[at] and not taken.all():
                raise PtxError(f"{opcode} is run by only part of a warp")
            if (opcode, operands) == ("bar.sync", ["0"]):
                warp.block.arrivals += 1
                yield _AT_BARRIER
            elif self._step(warp, at):
                yield WAIT
            at += 1
            if not is_alone and (at in self._joins or self._gathers[at]):
                return [(at, lanes)]

    def _step(self, warp, at):
        _, opcode, operands = self.kernel.statements[at]
        try:
            self._steps[at] = self._steps[at] or build(opcode, operands)
            return self._steps[at](warp)
        except PtxError as error:
            raise PtxError(f"{error}: {opcode} {', '.join(operands)}") from None

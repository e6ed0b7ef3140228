"""What each instruction does, after NVIDIA's "Parallel Thread Execution ISA". Branches are in `device`.

A builder takes the groups of its pattern, then the operands, and returns a function of the warp.
"""

import operator
import re

import numpy as np

from trtllm_harmony_fix.kernel.check.formats import from_bf16, from_fp8

from .state import LANES, SHARED_WINDOW, Mbarrier, PtxError, as_type

WAIT = "wait"  # returned by an instruction after which other warps should run
INTEGER, ANY = r"([usb](?:16|32|64))", r"([usb](?:8|16|32|64)|f32|pred)"
BUILDERS = []


def instruction(pattern):
    return lambda builder: BUILDERS.append((re.compile(pattern), builder)) or builder


def build(opcode, operands):
    for pattern, builder in BUILDERS:
        if found := pattern.fullmatch(opcode):
            return builder(*found.groups(), *operands)
    raise PtxError("unknown instruction")


def dtype_of(kind):
    return np.dtype(bool if kind == "pred" else {"s": "i", "b": "u"}.get(kind[0], kind[0]) + str(int(kind[1:]) // 8))


def reader(operand, kind):
    dtype = dtype_of(kind)
    if literal := re.fullmatch(r"0f([0-9A-F]{8})|(-?(?:0x[0-9a-fA-F]+|\d+))U?", operand):
        bits = int(literal[1], 16) if literal[1] else int(literal[2], 0) % 2**64
        constant = np.full(32, bits != 0) if kind == "pred" else as_type(np.full(32, bits, np.uint64), dtype)
        return lambda warp: constant
    if not re.fullmatch(r"%?\w+(\.[xyz])?", operand):
        raise PtxError(f"unknown operand {operand}")
    if re.fullmatch(r"%[a-z]{1,2}\d+", operand):  # the compiler may copy one of these before it is set
        return lambda warp: warp.get(operand, dtype)

    def named(warp):
        if operand not in warp.registers:
            raise PtxError(f"unknown operand {operand}")
        return warp.get(operand, dtype)

    return named


def members(operand):
    return operand.strip("{}").split(",")


def compute(target, function, kinds, operands):
    readers = [reader(operand, kind) for operand, kind in zip(operands, kinds, strict=True)]
    return lambda warp: warp.set(target, function(*[read(warp) for read in readers]))


# Arithmetic

_ELEMENTWISE = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mul.lo": operator.mul,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": operator.floordiv,
    "rem": operator.mod,
    "min": np.fmin,
    "max": np.fmax,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
    "ex2": np.exp2,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


@instruction(rf"(add|sub|mul\.lo|mad\.lo|min|max|neg|and|or|xor|not)\.{INTEGER}")
@instruction(r"(div|rem)\.(u32)")
@instruction(r"(and|or|xor|not)\.(pred)")
@instruction(r"(add|sub|mul|fma|min|max|neg|ex2|rcp|rsqrt)(?:\.rn|\.approx)?(?:\.ftz)?\.(f32)")
def _elementwise(name, kind, target, *operands):
    return compute(target, _ELEMENTWISE[name], [kind] * len(operands), operands)


@instruction(r"mul\.wide\.([us])32")
def _wide(sign, target, *operands):
    return compute(target, lambda a, b: a.astype(dtype_of(f"{sign}64")) * b, [f"{sign}32"] * 2, operands)


@instruction(rf"(shl|shr)\.{INTEGER}")
def _shift(name, kind, target, *operands):
    shift, width = operator.lshift if name == "shl" else operator.rshift, int(kind[1:])
    # Like PTX, and unlike C, NumPy shifts every bit out when the count is the width.
    return compute(target, lambda a, n: shift(a, np.minimum(n, width).astype(a.dtype)), [kind, "u32"], operands)


@instruction(r"bfi\.b32")
def _insert_bits(target, *operands):
    def insert(field, base, position, length):
        mask = ~(np.full_like(base, 0xFFFFFFFF) << (length & 255)) << (position & 255)
        return base & ~mask | field << (position & 255) & mask

    return compute(target, insert, ["u32"] * 4, operands)


@instruction(rf"setp\.(eq|ne|lt|le|gt|ge)\.{INTEGER}")
@instruction(r"setp\.(eq|neu|lt|le|gt|ge)(?:\.ftz)?\.(f32)")
def _compare(name, kind, target, *operands):
    return compute(target, getattr(operator, name[:2]), [kind] * 2, operands)


@instruction(rf"selp\.{ANY}")
def _select(kind, target, *operands):
    return compute(target, lambda a, b, choice: np.where(choice, a, b), [kind, kind, "pred"], operands)


@instruction(rf"mov\.{ANY}")
def _move(kind, target, source):
    if source.startswith("{"):
        parts = members(source)
        kinds = [f"u{int(kind[1:]) // len(parts)}"] * len(parts)
        return compute(target, lambda *values: np.stack(values, 1).view(dtype_of(kind))[:, 0], kinds, parts)
    if target.startswith("{"):
        read, part = reader(source, kind), f"u{int(kind[1:]) // 8 // len(members(target))}"
        return lambda warp: _set_all(warp, members(target), read(warp).copy().view(part).reshape(32, -1))
    return compute(target, lambda value: value, [kind], [source])


def _set_all(warp, names, columns):
    for name, column in zip(names, columns.T, strict=True):
        warp.set(name, column.copy())


# Conversions


def _nearest_bf16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _halves(words):
    """[..., 2]: the low half of each word, then the high one."""
    return np.ascontiguousarray(words)[..., None].view(f"u{words.itemsize // 2}")


def _words(halves):
    return np.ascontiguousarray(halves).view(np.uint32)[..., 0]


def _directed(values, towards):
    """An integer as the float32 next to it, on the side of `towards`."""
    nearest = values.astype(np.float32)
    overshot = np.sign(nearest - values.astype(np.float64)) * np.sign(towards - values.astype(np.float64)) < 0
    return np.where(overshot, np.nextafter(nearest, np.float32(towards)), nearest)


_CONVERSIONS = {
    "f32.f16": (["f16"], lambda a: a.astype(np.float32)),
    "rn.bf16.f32": (["f32"], _nearest_bf16),
    "rz.bf16.f32": (["u32"], lambda a: (a >> 16).astype(np.uint16)),
    "rn.bf16x2.f32": (["f32", "f32"], lambda high, low: _words(_nearest_bf16(np.stack([low, high], 1)))),
    "rn.f16x2.e4m3x2": (["u16"], lambda a: _words(from_fp8(_halves(a)).astype(np.float16))),
    "rzi.ftz.u32.f32": (["f32"], lambda a: np.nan_to_num(a.astype(np.float64)).clip(0, 2**32 - 1).astype(np.uint32)),
    "rz.f32.s32": (["s32"], lambda a: _directed(a, 0)),
    "rm.f32.s32": (["s32"], lambda a: _directed(a, -np.inf)),
    "rp.f32.s32": (["s32"], lambda a: _directed(a, np.inf)),
}


@instruction(rf"cvt\.({'|'.join(map(re.escape, _CONVERSIONS))})")
def _convert(name, target, *operands):
    kinds, function = _CONVERSIONS[name]
    return compute(target, function, kinds, operands)


@instruction(r"cvt\.([us](?:16|32|64))\.([us](?:8|16|32|64))")
def _convert_integer(to, kind, target, source):
    return compute(target, lambda a: a.astype(dtype_of(to)), [kind], [source])


@instruction(r"fma\.rn\.bf16x2")
def _fma_bf16(target, *operands):
    def fma(*words):
        a, b, c = (from_bf16(_halves(word)).astype(np.float64) for word in words)
        return _words(_nearest_bf16(a * b + c))

    return compute(target, fma, ["u32"] * 3, operands)


@instruction(r"cvta\.(to\.global|shared)\.u64")
def _convert_address(space, target, source):
    return compute(target, lambda a: a + np.uint64(SHARED_WINDOW * (space == "shared")), ["u64"], [source])


# Memory


def address(operand, space):
    """Reads the address of each active lane."""
    base, offset = re.fullmatch(r"\[([%\w]+)(?:\+(-?\d+))?\]", operand).groups("0")
    read = reader(base, "s64" if space in ("global", "generic") else "s32")
    offset = int(offset) - SHARED_WINDOW * (space == "generic")

    def addresses(warp):
        found = read(warp).astype(np.int64) + offset
        return (found + LANES * warp.local_bytes if space == "local" else found)[warp.lanes]

    return addresses


@instruction(rf"ld\.(global|shared|local|param)(?:\.nc|\.L[12]::\w+)*(?:\.v[24])?\.{ANY}")
def _load(space, kind, target, source, _cache_policy=None):
    names, dtype, where = members(target), dtype_of(kind), address(source, space)

    def load(warp):
        values = np.zeros((32, len(names)), dtype)
        values[warp.lanes] = warp.memories[space].read(where(warp), len(names) * dtype.itemsize).view(dtype)
        _set_all(warp, names, values)

    return load


@instruction(rf"st\.(global|shared|local)(?:\.v[24])?\.{ANY}")
def _store(space, kind, target, source):
    readers, where = [reader(name, kind) for name in members(source)], address(target, space)

    def store(warp):
        rows = np.stack([read(warp) for read in readers], 1).view(np.uint8)
        warp.memories[space].write(where(warp), rows[warp.lanes])

    return store


@instruction(r"atom\.acq_rel\.gpu\.global\.inc\.u32")
def _increment(target, place, limit):
    where, read = address(place, "global"), reader(limit, "u32")

    def increment(warp):
        memory, olds = warp.memories["global"], np.zeros(32, np.uint32)
        for lane, at in zip(warp.lanes, where(warp)[:, None], strict=True):
            olds[lane] = old = memory.read(at, 4).view(np.uint32).item()
            memory.write(at, np.array([[0 if old >= read(warp)[lane] else old + 1]], np.uint32).view(np.uint8))
        warp.set(target, olds)

    return increment


@instruction(r"cp\.async\.c[ag]\.shared\.global")
def _copy(target, source, size, filled=None):
    to, origin, count = address(target, "shared"), address(source, "global"), reader(filled or size, "u32")

    def copy(warp):
        counts = count(warp)[warp.lanes]
        if ((counts != 0) & (counts != int(size))).any():
            raise PtxError("a copy is only partly filled")
        rows = np.zeros((len(counts), int(size)), np.uint8)
        rows[counts > 0] = warp.memories["global"].read(origin(warp)[counts > 0], int(size))
        warp.memories["shared"].write(to(warp), rows)

    return copy


@instruction(r"cp\.async\.(?:commit|wait)_group|createpolicy\.fractional\.L2::evict_last\.b64|nanosleep\.u32")
@instruction(r"bar\.warp\.sync")  # `device` gathers the lanes before every instruction with `.sync`
def _nothing(*_):
    return lambda warp: None


# Barriers in shared memory


@instruction(r"mbarrier\.init\.b64")
def _init(target, count):
    where, read = address(target, "generic"), reader(count, "u32")

    def init(warp):
        for place, expected in zip(where(warp).tolist(), read(warp)[warp.lanes].tolist(), strict=True):
            warp.block.mbarriers[place] = Mbarrier(expected)

    return init


def _mbarriers(warp, where):
    try:
        return [warp.block.mbarriers[place] for place in where(warp).tolist()]
    except KeyError:
        raise PtxError("an mbarrier was never initialised") from None


def _arrival(where, count):
    def arrive(warp):
        warp.block.arrivals += 1
        for barrier, arrivals in zip(_mbarriers(warp, where), count(warp)[warp.lanes].tolist(), strict=True):
            barrier.arrived += arrivals
            if barrier.arrived == barrier.expected:
                barrier.arrived, barrier.phase = 0, barrier.phase + 1

    return arrive


@instruction(r"mbarrier\.arrive(?:\.noComplete)?\.release\.cta\.b64")
def _arrive(_state, target, count="1"):
    return _arrival(address(target, "generic"), reader(count, "u32"))


@instruction(r"cp\.async\.mbarrier\.arrive\.noinc\.shared\.b64")
def _arrive_after_copies(target):
    return _arrival(address(target, "shared"), reader("1", "u32"))


@instruction(r"mbarrier\.test_wait\.parity\.acquire\.cta\.b64")
def _test_wait(target, source, parity):
    where, read = address(source, "generic"), reader(parity, "u32")

    def test(warp):
        phases = np.zeros(32, np.uint32)
        phases[warp.lanes] = [barrier.phase for barrier in _mbarriers(warp, where)]
        warp.set(target, complete := (phases ^ read(warp)) & 1 == 1)
        return None if complete[warp.lanes].all() else WAIT

    return test


# The whole warp together


@instruction(r"shfl\.sync\.(idx|bfly)\.b32")
def _shuffle(mode, targets, *operands):
    value, lane, bounds, member_mask = (reader(operand, "s32") for operand in operands)
    target, _, in_range_target = targets.partition("|")

    def shuffle(warp):
        segment, wanted = bounds(warp) >> 8 & 31, lane(warp) & 31
        source = LANES ^ wanted if mode == "bfly" else LANES & segment | wanted & ~segment
        in_range = source <= (LANES & segment | bounds(warp) & 31 & ~segment)
        source = np.where(in_range, source, LANES)
        if not (member_mask(warp) >> source & 1).all():
            raise PtxError("a lane reads from outside its member mask")
        warp.set(target, value(warp)[source])
        if in_range_target:
            warp.set(in_range_target, in_range)

    return shuffle


@instruction(r"vote\.sync\.ballot\.b32")
def _ballot(target, predicate, mask):
    read, member_mask = reader(predicate, "pred"), reader(mask, "u32")

    def ballot(warp):
        warp.set(target, np.packbits(read(warp), bitorder="little").view(np.uint32) & member_mask(warp))

    return ballot


@instruction(r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16")
def _load_matrices(transposed, target, source):
    where = address(source, "shared")

    def load(warp):
        matrices = warp.memories["shared"].read(where(warp), 16).view(np.uint16).reshape(4, 8, 8)
        matrices = matrices.swapaxes(1, 2) if transposed else matrices
        _set_all(warp, members(target), _words(matrices.reshape(4, 32, 2)).T)

    return load


@instruction(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.bf16\.bf16\.f32")
def _multiply(target, *operands):
    kinds = ("u32", "u32", "f32")
    a, b, c = ([reader(name, kind) for name in members(names)] for names, kind in zip(operands, kinds, strict=True))

    def tiles(warp, readers):
        """A register holds an 8 by 8 tile: a row in each four lanes."""
        return from_bf16(_halves(np.stack([read(warp) for read in readers]))).reshape(-1, 8, 8).astype(np.float64)

    def multiply(warp):
        left = tiles(warp, a).reshape(2, 16, 8)  # in two halves along k
        product = (left @ tiles(warp, b).swapaxes(1, 2)).sum(axis=0)
        by_lane = product.reshape(2, 32, 2).swapaxes(0, 1).reshape(32, 4)
        _set_all(warp, members(target), (by_lane + np.stack([read(warp) for read in c], 1)).astype(np.float32))

    return multiply

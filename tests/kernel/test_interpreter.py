"""Small kernels whose answers are known. The layouts are the formulas of NVIDIA's PTX manual, written out."""

import struct

import numpy as np
import pytest

from support.ptx import Interpreter, PtxError
from trtllm_harmony_fix.kernel.check.formats import to_bf16
from trtllm_harmony_fix.kernel.check.launch import KernelLaunch

LANE = np.arange(32)
GROUP, IN_GROUP = LANE // 4, LANE % 4
WORDS = 16
# Each thread starts with its row of 16 words in %r0 to %r15, and writes them back. %t is its index in the block.
KERNEL = """
.version 8.1
.target sm_89
.address_size 64
.extern .shared .align 16 .b8 shared[];
.visible .entry test(.param .u64 test_param_0)
{
    .local .align 8 .b8 depot[16];
    .reg .b32 %r<32>, %t, %s;
    .reg .b16 %rs<4>;
    .reg .b64 %rd<8>;
    .reg .pred %p<4>;
    ld.param.u64 %rd0, [test_param_0];
    mov.u32 %t, %tid.x;
    mov.u32 %r16, %ctaid.y; mov.u32 %r17, %ntid.x; mad.lo.s32 %r16, %r16, %r17, %t;
    mul.wide.u32 %rd1, %r16, 64;
    add.s64 %rd1, %rd0, %rd1;
    mov.u32 %s, shared;
    cvt.u64.u32 %rd2, %s; cvta.shared.u64 %rd2, %rd2;
    LOADS
    BODY
    STORES
    ret;
}
"""
QUADS = [(f"{{%r{i}, %r{i + 1}, %r{i + 2}, %r{i + 3}}}", f"[%rd1+{4 * i}]") for i in range(0, WORDS, 4)]


def run(body, *columns, threads=32, blocks=1):
    """The registers at the end: [register, thread]."""
    rows = np.zeros((threads * blocks, WORDS), np.uint32)
    for index, column in enumerate(columns):
        rows[:, index] = column
    ptx = KERNEL.replace("LOADS", "".join(f"ld.global.v4.u32 {names}, {at};" for names, at in QUADS))
    ptx = ptx.replace("STORES", "".join(f"st.global.v4.u32 {at}, {names};" for names, at in QUADS))
    address = (device := Interpreter()).upload(rows.tobytes())
    launch = KernelLaunch("test", (1, blocks, 1), (threads, 1, 1), 1024, [struct.pack("<Q", address)])
    device.run(ptx.replace("BODY", body), launch)
    return np.frombuffer(device.download(address, rows.nbytes), np.uint32).reshape(rows.shape).T


def pair(low, high):
    return low.astype(np.uint32) | high.astype(np.uint32) << 16


def bits(number):
    return struct.unpack("<I", struct.pack("<f", number))[0]


@pytest.mark.parametrize(
    ("body", "inputs", "answer"),
    [
        ("sub.s32 %r0, %r0, %r1;", (1, 2), 0xFFFFFFFF),
        ("max.s32 %r0, %r0, %r1;", (0xFFFFFFFF, 2), 2),
        ("max.u32 %r0, %r0, %r1;", (0xFFFFFFFF, 2), 0xFFFFFFFF),
        ("div.u32 %r0, %r0, %r1;", (0xFFFFFFFF, 16), 0x0FFFFFFF),
        ("shl.b32 %r0, %r0, %r1;", (1, 33), 0),
        ("shr.s32 %r0, %r0, %r1;", (0x80000000, 40), 0xFFFFFFFF),
        ("mov.u64 %rd3, -1; shl.b64 %rd3, %rd3, %r0; cvt.u32.u64 %r0, %rd3;", (65,), 0),
        ("mul.wide.u32 %rd3, %r0, %r0; mov.b64 {%r1, %r0}, %rd3;", (0x80000000,), 0x40000000),
        ("bfi.b32 %r0, %r0, %r1, 8, 4;", (0xAB, 0x11111111), 0x11111B11),
        ("cvt.s32.s8 %r0, %r0;", (0x180,), 0xFFFFFF80),
        ("setp.lt.s32 %p0, %r0, 0; selp.b32 %r0, 7, 9, %p0;", (0x80000000,), 7),
        ("setp.neu.ftz.f32 %p0, %r0, %r0; selp.b32 %r0, 7, 9, %p0;", (0x7FC00000,), 7),
        ("max.ftz.f32 %r0, %r0, 0f40000000;", (0x7FC00000,), bits(2)),
        ("fma.rn.ftz.f32 %r0, %r0, %r0, %r1;", (bits(1 + 2**-12), bits(-1)), bits(2**-11 + 2**-24)),
        ("ex2.approx.ftz.f32 %r0, %r0;", (bits(-3),), bits(0.125)),
        ("rsqrt.approx.ftz.f32 %r0, %r0; rcp.rn.ftz.f32 %r0, %r0;", (bits(64),), bits(8)),
        ("cvt.rn.bf16x2.f32 %r0, %r0, %r1;", (0x3F808000, 0x3F818000), 0x3F803F82),  # both are ties
        ("fma.rn.bf16x2 %r0, %r0, %r1, %r2;", (0x40004040, 0x40804080, 0x3F803F80), 0x41104150),  # (2, 3) * 4 + 1
        ("cvt.u16.u32 %rs0, %r0; cvt.rn.f16x2.e4m3x2 %r0, %rs0;", (0xFE01,), 0xDF001800),  # -448 and 2**-9
        ("cvt.rm.f32.s32 %r0, %r0;", (2**24 + 3,), bits(2**24 + 2)),
        ("cvt.rp.f32.s32 %r0, %r0;", (2**24 + 1,), bits(2**24 + 2)),
        ("cvt.u16.u32 %rs0, %r0; mov.b32 %r0, {0, %rs0};", (0x1234,), 0x12340000),
    ],
)
def test_arithmetic(body, inputs, answer):
    assert set(run(body, *inputs)[0]) == {answer}


def test_mma():
    random = np.random.RandomState(0)
    a, b, c = (random.randint(-9, 9, shape).astype(np.float32) for shape in [(16, 16), (16, 8), (16, 8)])
    k = 2 * IN_GROUP
    left = [pair(*(to_bf16(a[GROUP + 8 * (i % 2), k + 8 * (i // 2) + j]) for j in (0, 1))) for i in range(4)]
    right = [pair(*(to_bf16(b[k + 8 * i + j, GROUP]) for j in (0, 1))) for i in range(2)]
    places = [(GROUP + 8 * (i // 2), k + i % 2) for i in range(4)]
    body = """mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {%r0, %r1, %r2, %r3}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r6, %r7, %r8, %r9};"""
    result = run(body, *left, *right, *(c[place].view(np.uint32) for place in places))
    assert result[:4].view(np.float32).tolist() == [(a @ b + c)[place].tolist() for place in places]


@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_ldmatrix(transposed):
    rows = np.arange(256).reshape(32, 8)  # each lane stores one, and names another for the load
    body = f"""
        mad.lo.s32 %r16, %t, 16, %s; st.shared.v4.u32 [%r16], {{%r0, %r1, %r2, %r3}}; bar.warp.sync -1;
        mad.lo.s32 %r16, %r4, 16, %s;
        ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 {{%r0, %r1, %r2, %r3}}, [%r16];"""
    result = run(body, *(pair(rows[:, i], rows[:, i + 1]) for i in (0, 2, 4, 6)), named := LANE * 5 % 32)
    for register, matrix in zip(result, rows[named].reshape(4, 8, 8), strict=False):
        matrix = matrix.T if transposed else matrix
        assert (register == pair(matrix[GROUP, 2 * IN_GROUP], matrix[GROUP, 2 * IN_GROUP + 1])).all()


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ("shfl.sync.bfly.b32 %r0|%p0, %t, 5, 31, -1;", LANE ^ 5),
        ("shfl.sync.idx.b32 %r0|%p0, %t, 39, 31, -1;", 7),
        ("shfl.sync.idx.b32 %r0|%p0, %t, 6, 0x1c1f, -1;", 4 * GROUP + 2),
        ("shfl.sync.bfly.b32 %r0|%p0, %t, 4, 0x1c1f, -1;", LANE & ~4),  # a later segment is out of range
        ("setp.lt.u32 %p0, %t, 5; vote.sync.ballot.b32 %r0, %p0, -1;", 31),
    ],
)
def test_shuffles_and_votes(body, answer):
    assert (run(body)[0] == answer).all()


def test_lanes_branch_apart_and_join_before_a_shuffle():
    body = """
        setp.lt.u32 %p1, %t, 4; @%p1 bra LATE;
    LOOP:
        add.s32 %r0, %r0, 3; add.s32 %r1, %r1, 1; setp.ge.u32 %p0, %r1, %t; @!%p0 bra LOOP;
    JOIN:
        shfl.sync.bfly.b32 %r0|%p0, %r0, 31, 31, -1; bra.uni END;
    LATE:
        mov.u32 %r0, 1000; bra JOIN;
    END:"""
    assert (run(body)[0] == np.where(LANE < 4, 1000, 3 * LANE)[::-1]).all()


def test_a_barrier_orders_warps_and_each_block_has_its_own_memory():
    body = """
        mad.lo.s32 %r16, %t, 4, %s; st.shared.u32 [%r16], %r0;
        mov.u64 %rd3, depot; st.local.u32 [%rd3+4], %r0;
        bar.sync 0;
        xor.b32 %r16, %t, 63; mad.lo.s32 %r16, %r16, 4, %s; ld.shared.u32 %r1, [%r16]; ld.local.u32 %r2, [%rd3+4];"""
    result = run(body, index := np.arange(128), threads=64, blocks=2)
    assert (result[1] == index ^ 63).all() and (result[2] == index).all()


def test_a_warp_waits_on_an_mbarrier_for_another_warps_copy():
    body = """
        setp.eq.s32 %p0, %t, 0; @%p0 mbarrier.init.b64 [%rd2], 32; bar.sync 0;
        and.b32 %r16, %t, 31; mad.lo.s32 %r16, %r16, 16, %s;
        setp.lt.u32 %p0, %t, 32; @%p0 bra WAIT;
        cp.async.cg.shared.global [%r16+16], [%rd1], 16, %r1;
        cp.async.mbarrier.arrive.noinc.shared.b64 [%s];
    WAIT:
        { .reg .pred ready; mbarrier.test_wait.parity.acquire.cta.b64 ready, [%rd2], 0; selp.b32 %r17, 1, 0, ready; }
        setp.eq.s32 %p0, %r17, 0; @%p0 bra WAIT;
        ld.shared.u32 %r2, [%r16+16];
        mbarrier.test_wait.parity.acquire.cta.b64 %p0, [%rd2], 1; selp.b32 %r3, 1, 0, %p0;"""
    result = run(body, index := np.arange(64), 16 * (index % 2), threads=64)
    assert (result[2, :32] == (32 + LANE) * (LANE % 2)).all() and not result[3].any()


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("popc.b32 %r0, %r0;", "unknown instruction: popc"),
        ("add.sat.s32 %r0, %r0, 1;", "unknown instruction"),
        ("mov.u32 %r0, %clock;", "unknown operand"),
        ("ld.global.u32 %r0, [%rd1+64];", "outside global"),
        ("ld.shared.u32 %r0, [%s+2];", "misaligned"),
        ("setp.eq.s32 %p0, %t, 0; @%p0 shfl.sync.idx.b32 %r0|%p1, %t, 0, 31, -1;", "part of a warp"),
        ("mbarrier.arrive.release.cta.b64 %rd3, [%rd2];", "never initialised"),
        (
            "mbarrier.init.b64 [%rd2], 1; L: mbarrier.test_wait.parity.acquire.cta.b64 %p0, [%rd2], 0; @!%p0 bra L;",
            "deadlock",
        ),
    ],
)
def test_what_it_cannot_vouch_for_is_an_error(body, error):
    with pytest.raises(PtxError, match=error):
        run(body)

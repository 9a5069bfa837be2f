"""`run` and `padded` on GPU arrays, with a library whose memory is really the host's."""

from dataclasses import replace

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from dispatch.stand_in import There, install
from matmul_book import parts
from matmul_book.dispatch import backends, replay
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.hardware import BLACKWELL, SM_80
from matmul_book.layouts.strides import address_of
from support import operands

pytestmark = pytest.mark.compiler


@pytest.fixture
def card(monkeypatch):
    return install(monkeypatch)


def product(m=64, n=48, k=32, **where):
    return [There(x, **where) for x in (*operands(m, n, k), np.zeros((m, n), "f2"))]


@pytest.mark.parametrize("version", ["v0", "v4", "p3"])
def test_the_kernel_gets_the_arrays_own_memory_and_only_c_counts_as_written(version, card):
    arrays = product(device=1)
    mb.run(mb.configure(version).launch(*arrays))
    ((device, stream, words),) = card.launches
    assert (device, stream, card.copies, card.orders) == (1, 7, [], [])
    assert {address_of(x.numbers) for x in arrays} <= words
    assert [x.writes for x in arrays] == [0, 0, 1]


def test_a_blackwell_gets_mended_maps_and_one_notice_for_tcgen05(card, monkeypatch, capsys):
    from matmul_book.gpu import launch

    mb.run(mb.configure("v4").launch(*product()))
    monkeypatch.setattr(backends, "find_gpu", lambda i: Gpu(i, "B200", BLACKWELL, 148, 50 << 20))
    replay.forget()
    launch._say_never_run.cache_clear()
    mb.run(mb.configure("v0").launch(*product()))
    assert (card.mended, capsys.readouterr().err) == ([], "")
    for _ in range(2):
        mb.run(mb.configure("b4").launch(*product()))
    (notice,) = capsys.readouterr().err.splitlines()
    assert "assembled and simulated, never run, so check what the B200 gives" in notice
    assert (len(card.launches), len(card.mended)) == (4, 6)


@cuda.jit(device=True)
def put(g_to, i, value):
    g_to[i] = value


@cuda.jit
def writes_in_many_ways(g_index, g_added, g_read, pair, g_called, g_unused, g_one, g_other):
    i = g_index[cuda.threadIdx.x]
    cuda.atomic.add(g_added, i, g_read[i])
    pair[1][i:][0] = pair[0][i]
    put(g_called, i, g_read[0])
    g_either = g_one if i > 3 else g_other
    g_either[i] = 1


def test_writes_are_found_however_they_are_made(card):
    x = [There(np.zeros(32, "i4")) for _ in range(9)]
    with pytest.raises(TypeError, match=r"g_index is a stand-in array but pair\[1\] is a NumPy"):
        mb.run(mb.Launch(writes_in_many_ways, 1, 32, (*x[:3], (x[3], np.zeros(32)), *x[5:])))

    @cuda.jit
    def flat(g_index, g_added, g_read, g_from, g_sliced, g_called, g_unused, g_one, g_other):
        pair = g_from, g_sliced
        writes_in_many_ways(g_index, g_added, g_read, pair, g_called, g_unused, g_one, g_other)

    mb.run(mb.Launch(flat, 1, 32, tuple(x)))
    assert [array.writes for array in x] == [0, 1, 0, 0, 1, 1, 0, 1, 1]


def test_work_goes_on_the_outputs_stream_in_order_with_the_others(card):
    a, b, c = product()
    mb.run(mb.configure("v0").launch(a, b, replace(c, stream=9)))
    assert (card.launches[0][1], card.orders) == (9, [(9, 7), (7, 9)])


def test_arrays_that_do_not_go_together(card):
    (a, b, c), v4 = product(), mb.configure("v4")
    for use in mb.run, mb.simulate:
        with pytest.raises(TypeError, match="g_a is a stand-in array but g_b is a NumPy array"):
            use(v4.launch(a, b.numbers, c))
        with pytest.raises(ValueError, match="g_a is on GPU 0 but g_c is on GPU 1"):
            use(v4.launch(a, b, replace(c, device=1)))
    launch, b.numbers = v4.launch(a, b, c), b.numbers.copy()
    with pytest.raises(ValueError, match="g_b's array has moved in memory"):
        mb.run(launch)
    assert not card.launches


@pytest.mark.parametrize("version", ["v0", "v4"])
@pytest.mark.parametrize("use", [mb.simulate, lambda x: mb.run(x, backend="simulator")])
def test_the_simulator_asks_for_numpy_arrays(version, use, card):
    with pytest.raises(TypeError, match=r"g_a is a stand-in array on the GPU.*with \.numbers"):
        use(mb.configure(version).launch(*product()))
    assert not card.launches


def test_a_card_that_lacks_an_instruction_says_so(card, monkeypatch):
    monkeypatch.setattr(backends, "find_gpu", lambda i: Gpu(i, "A100", SM_80, 108, 40 << 20))
    with pytest.raises(mb.UnsupportedInstruction):
        mb.run(mb.configure("v4").launch(*product()))


def test_a_plain_array_keeps_its_strides(card):
    a, b, c = product()
    b.numbers = np.repeat(b.numbers, 3, 1)[::-1, ::3]
    mb.run(mb.configure("v0").launch(a, b, c))
    assert {address_of(b.numbers), -288, 6} <= card.launches[0][2]


@pytest.mark.parametrize("version", ["v0", "v4"])
def test_a_report_is_the_same_for_any_kind_of_array(version, card):
    arrays, launch = product(), mb.configure(version).launch
    report = mb.compile_report(launch(*arrays))
    assert report.ptx == mb.compile_report(launch(*(x.numbers for x in arrays))).ptx


@pytest.mark.parametrize(("order", "strides"), [("C", (48, 2)), ("F", (2, 32))])
def test_padding_is_one_copy_on_the_gpu(order, strides, card):
    x = There(np.zeros((13, 21), "f2", order))
    y = mb.padded(x)
    ((_, stream, _),) = card.launches
    assert (y.shape, y.numbers.strides, stream, card.copies) == (x.shape, strides, 7, [])
    assert parts.TensorMap(y, (16, 16)).fields.padded
    assert mb.padded(y) is y


def test_records_need_only_their_fields_aligned(card):
    @cuda.jit
    def move(g_points):
        g_points[0].x += g_points[0].z

    point = np.dtype([(name, "f4") for name in "xyz"], align=True)
    memory = np.zeros(8, "f4")
    for start in 0, 1:  # one of these is no multiple of a record's 12 bytes
        mb.run(mb.Launch(move, 1, 1, (There(memory[start : start + 6].view(point)),)))
    assert len(card.launches) == 2

"""The repacking kernels: any strides, and not a byte more."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.gpu import repack
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.layouts.strides import address_of, span
from support import on_both

SIZES = [1, 2, 4, 8]


def within_noise(rng, shape, size, order=None, steps=None, pad=None, offset=None):
    """A view with the axes in this order, and the random bytes that it lies in."""
    order = rng.permutation(len(shape)) if order is None else order
    steps = rng.choice([1, 1, 1, 1, -1, 2], len(shape)) if steps is None else steps
    pad, offset = (rng.integers(9) if x is None else x for x in (pad, offset))
    strides, reach = [0] * len(shape), 1
    for axis in order[::-1]:
        strides[axis] = int(steps[axis] * reach * size)
        reach = reach * abs(steps[axis]) * max(shape[axis], 1) + pad
    memory = rng.integers(1, 256, (reach + offset + 8) * size, np.uint8)
    start = offset * size - sum(
        max(n - 1, 0) * min(s, 0) for n, s in zip(shape, strides, strict=True)
    )
    return np.ndarray(shape, f"u{size}", memory, start, strides), memory


def run(make, backend, *pairs):
    """On a GPU, all the memory round the views goes there and comes back too."""
    if backend == "simulator":
        return mb.run(make(*(view for view, _ in pairs)), backend=backend)
    from matmul_book.gpu import driver, launch, probe

    gpu = probe.find_gpu()
    with driver.using(gpu.ordinal):
        there = [driver.Allocation(gpu.ordinal, memory.nbytes) for _, memory in pairs]
        arrays = []
        for (view, memory), copy in zip(pairs, there, strict=True):
            driver.copy(copy.pointer, address_of(memory), memory.nbytes, 0)
            pointer = copy.pointer + address_of(view) - address_of(memory)
            arrays.append(DeviceArray(pointer, view.shape, view.strides, view.dtype))
        launch.prepare(make(*arrays), gpu).start(0)
        driver.copy(address_of(pairs[0][1]), there[0].pointer, pairs[0][1].nbytes, 0)


def assert_writes(backend, target, source=None):
    view, memory = target
    before = memory.copy()
    view[...] = source[0] if source else int.from_bytes(b"\x80" * view.itemsize)
    want, memory[:] = memory.copy(), before
    if source:
        run(repack.copy_launch, backend, target, source)
    else:
        run(lambda x: repack.fill_launch(x, 0x80), backend, target)
    np.testing.assert_array_equal(memory, want)


def random_cases(backend, size, count):
    rng = np.random.default_rng(size)
    for _ in range(count):
        shape = tuple(map(int, rng.permutation([rng.integers(1, 4), *rng.integers(1, 45, 2)])))
        shape = shape[rng.integers(2) :]
        target, (source, memory) = within_noise(rng, shape, size), within_noise(rng, shape, size)
        if rng.random() < 0.25:
            source = np.broadcast_to(source[:1] if rng.random() < 0.5 else source[..., :1], shape)
        assert_writes(backend, target, (source, memory))
        assert_writes(backend, target)


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize("size", SIZES)
def test_any_strides(backend, size):
    random_cases(backend, size, 10 if backend == "simulator" else 200)


@pytest.mark.not_quick
@on_both
def test_lines_at_every_alignment_with_nothing_to_spare(backend):
    rng = np.random.default_rng(0)
    for to, start in np.ndindex(8, 8):
        target, (source, memory) = (
            within_noise(rng, (2, 32 + to), 1, (0, 1), (1, 1), pad, offset)
            for pad, offset in ((1, to), (0, start))
        )
        assert repack.copy_launch(target[0], source).kernel is repack._copy_lines
        assert_writes(backend, target, (source, memory[: span(source)[1] - address_of(memory)]))


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize(("size", "count"), [(1, 4), (2, 2), (4, 1)])
def test_aligned_transposes_move_whole_words(backend, size, count):
    rng, shape = np.random.default_rng(0), (2, 36 * count, 4 * count)
    pairs = [within_noise(rng, shape, size, x, (1, 1, 1), 4, 4) for x in ((0, 1, 2), (0, 2, 1))]
    for target, source in pairs, pairs[::-1]:
        assert repack.copy_launch(target[0], source[0]).args[2].count == count
        assert_writes(backend, target, source)
        target[0][...] += 1


@on_both
@pytest.mark.parametrize(
    ("shape", "order", "step"),
    [((2, 2, 1030), (0, 1, 2), 1), ((2, 3, 130), (0, 1, 2), 2), ((2, 33, 35), (0, 2, 1), 1)],
)
def test_more_than_the_grid_holds(backend, shape, order, step, monkeypatch):
    monkeypatch.setattr(repack, "MAX_GRID", (1, 1, 1))
    rng = np.random.default_rng(0)
    target = within_noise(rng, shape, 8, (0, 1, 2), (1, 1, 1))
    assert_writes(backend, target, within_noise(rng, shape, 8, order, (1, 1, step)))
    assert_writes(backend, target)


@on_both
@pytest.mark.parametrize("shape", [(0, 40), (40, 0), (0, 40, 40)])
def test_nothing_to_move(backend, shape):
    rng = np.random.default_rng(0)
    assert_writes(backend, within_noise(rng, shape, 2), within_noise(rng, shape, 2))
    assert_writes(backend, within_noise(rng, shape, 2))


def test_bad_arrays():
    with pytest.raises(ValueError, match=r"cannot copy \(2, 3\) of float32 to \(3, 2\)"):
        repack.copy_launch(np.zeros((3, 2), "f4"), np.zeros((2, 3), "f4"))
    with pytest.raises(ValueError, match="2 or 3 dimensions"):
        repack.fill_launch(np.zeros(3), 0)
    with pytest.raises(ValueError, match="not aligned"):
        repack.fill_launch(DeviceArray(257, (2, 2), (4, 2), np.dtype("f2")), 0)


@pytest.mark.compiler
@pytest.mark.parametrize("size", [1, 8])
def test_the_kernels_compile_for_the_oldest_card_and_stay_in_registers(size):
    square = np.zeros((64, 64), f"u{size}")
    launches = [repack.copy_launch(square, x) for x in (square, square.T, square[:, ::-1])]
    launches.append(repack.fill_launch(square, 0))
    assert len({launch.kernel for launch in launches}) == 4
    assert [mb.compile_report(launch, "sm_75").stack_bytes for launch in launches] == [0] * 4


@pytest.mark.gpu
def test_offsets_past_32_bits():
    torch = pytest.importorskip("torch")
    from matmul_book.gpu import launch, probe

    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB of GPU memory")
    side, byte = 2**16 + 4, np.dtype("u1")
    source = torch.empty((side, side), dtype=torch.uint8, device="cuda").random_()
    target = torch.empty_like(source)
    to = DeviceArray(target.data_ptr(), (side, side), (side, 1), byte)
    for view in source, source.T, source[:, :1].expand(side, side):
        given = DeviceArray(view.data_ptr(), (side, side), view.stride(), byte)
        launch.prepare(repack.copy_launch(to, given), probe.find_gpu()).start(0)
        assert all(map(torch.equal, target.split(4096), view.split(4096)))
    launch.prepare(repack.fill_launch(to, 0), probe.find_gpu()).start(0)
    assert not target.any()
    del source, target, view
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")
def test_clean_under_memcheck():
    command = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=9", sys.executable]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([*command, __file__], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout


if __name__ == "__main__":
    test_lines_at_every_alignment_with_nothing_to_spare("gpu")
    test_aligned_transposes_move_whole_words("gpu", 1, 4)
    random_cases("gpu", 2, 40)

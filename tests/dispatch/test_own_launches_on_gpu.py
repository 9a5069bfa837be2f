"""`run` and `padded` on PyTorch, CuPy and Numba arrays, and graphs of calls on Numba's."""

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from gpu.test_arrays_on_gpu import library
from support import assert_same, exact, operands

pytestmark = pytest.mark.gpu
each_library = pytest.mark.parametrize("name", ["torch", "cupy", "numba"])
_SECOND = 1_500_000_000  # of the GPU's clock, roughly


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    yield module
    module.cuda.synchronize()


@cuda.jit
def doubled(g_from, g_to):
    row, col = cuda.blockIdx.x, cuda.threadIdx.x
    g_to[row, col] = 2 * g_from[row, col]


def double(source, target):
    mb.run(mb.Launch(doubled, *target.shape, (source, target)))


@each_library
@pytest.mark.parametrize(("version", "n"), [("v4", 301), ("p3", 304)])
def test_tiles_of_padded_arrays(name, version, n):
    (there, back), (a, b) = library(name), operands(130, n, 99)
    x, y, z = (mb.padded(there(array)) for array in (a, b, np.zeros((130, n), "f2")))
    assert (type(x), tuple(x.shape)) == (type(there(a)), a.shape)
    assert mb.padded(z) is z
    mb.run(mb.configure(version).launch(x, y, z))
    assert mb.check(z, there(a), there(b)).worst <= 1
    assert_same(back(mb.matmul(x, y)).astype("f2"), exact(a, b))


@each_library
def test_plain_arrays_with_gaps_are_changed_in_place(name, torch):
    x, want = np.arange(96, dtype="f4").reshape(8, 12), np.zeros((8, 12), "f4")
    there = cuda.to_device if name == "numba" else library(name)[0]
    source, target = there(x), there(want)
    double(source[::2, 1::3], target[1:5, 2:10:2])
    want[1:5, 2:10:2] = 2 * x[::2, 1::3]
    assert_same(target.copy_to_host() if name == "numba" else library(name)[1](target), want)


@each_library
def test_the_kernel_waits_its_turn_on_the_callers_stream_and_the_host_does_not(name, torch):
    source, target = torch.zeros(2, 4, 4, device="cuda")
    double(source, target)  # compiles it
    stream = torch.cuda.Stream()  # which does not wait for the default one, nor that for it
    if name == "torch":
        arrays, context = (source, target), torch.cuda.stream(stream)
    elif name == "cupy":
        cupy = pytest.importorskip("cupy")
        arrays = cupy.asarray(source), cupy.asarray(target)
        context = cupy.cuda.Stream(non_blocking=True)
        stream = torch.cuda.ExternalStream(context.ptr)
    else:
        theirs, context = cuda.external_stream(stream.cuda_stream), cuda.defer_cleanup()
        arrays = [cuda.as_cuda_array(x).bind(theirs) for x in (source, target)]
    source.fill_(1)  # the first use of a kernel loads it, which waits for the GPU
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(_SECOND // 3)
        source.fill_(3)
    with context:
        double(*arrays)
    assert not stream.query()
    stream.synchronize()
    assert (target == 6).all()


def test_pytorch_is_told_of_what_is_written_and_of_nothing_else(torch):
    source, target, weight = (torch.ones(4, 4, device="cuda") for _ in "abc")
    kept, spoiled = ((weight.requires_grad_() * saved).sum() for saved in (source, target))
    double(source, target)
    kept.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.backward()


def test_arrays_in_the_wrong_place(torch):
    x = torch.ones(4, 4, device="cuda")
    with pytest.raises(TypeError, match="g_to is on cpu"):
        double(x, x.cpu())
    with pytest.raises(TypeError, match="g_from is a PyTorch array but g_to is a NumPy array"):
        double(x, np.ones((4, 4), "f4"))
    with pytest.raises(TypeError, match=r"g_from is a PyTorch array on the GPU.*\.cpu\(\)"):
        mb.run(mb.Launch(doubled, 4, 4, (x, x)), backend="simulator")


def test_the_debug_launch(torch):
    x, y = torch.ones(2, 4, 4, device="cuda")
    mb.run(mb.Launch(doubled, 4, 4, (x, y)), debug=True)
    assert (y == 2).all()


@pytest.mark.parametrize("shape", [(256, 256, 64), (64, 64, 16384), (65, 33, 17)], ids=str)
def test_a_graph_of_calls_on_numba_arrays_with_no_out(shape):
    from cuda.bindings import driver as cu

    from matmul_book.dispatch import replay
    from matmul_book.gpu.driver import _ok

    (m, n, k), stream = shape, cuda.stream()
    a, b = (cuda.to_device(np.ones(side, "f2"), stream) for side in ((m, k), (k, n)))
    replay.forget()
    with cuda.defer_cleanup():
        _ok(cu.cuStreamBeginCapture(int(stream), cu.CUstreamCaptureMode(0)))  # the strictest mode
        try:
            results = [mb.matmul(a, b) for _ in ("planned", "replayed")]
        finally:
            outcome = cu.cuStreamEndCapture(int(stream))
    graph = _ok(cu.cuGraphInstantiate(_ok(outcome), 0))
    for value in 2, 0.5:
        a.copy_to_device(np.full((m, k), value, "f2"), stream)
        _ok(cu.cuGraphLaunch(graph, int(stream)))
        stream.synchronize()
        found = [result.copy_to_host() for result in results]
        stream.synchronize()
        assert all((x == value * k).all() for x in found)


def test_a_write_to_a_read_only_array_is_not_lost_in_silence():
    x, y = np.ones((2, 4, 4), "f4")
    x.flags.writeable = False
    double(x, y)
    with pytest.raises(ValueError, match="wrote to a read-only array"):
        double(y, x)
    assert (x.max(), y.min()) == (1, 2)

"""mb.gemm on arrays that live on the GPU: streams, graphs, threads, gradients and sizes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import matmul_book as mb
from dispatch.test_gemm import CHOICES, awkward_case
from matmul_book.dispatch import replay
from matmul_book.dispatch.gemm import api
from matmul_book.dispatch.gemm.request import Request
from matmul_book.general import portable_tilings
from matmul_book.general.choosing import MENU
from matmul_book.general.tuning import CLUSTERS, Choice
from matmul_book.general.work import Work, config_of
from matmul_book.gpu.libraries import numpy_dtype
from matmul_book.layouts.hardware import HOPPER
from matmul_book.layouts.strides import address_of

pytestmark = pytest.mark.gpu

# Each takes another route: one kernel; K in pieces; all three arrays repacked.
ROUTES = [(256, 256, 64), (64, 64, 16384), (65, 33, 17), (1500, 1501, 333)]  # the last repacks
routes = pytest.mark.parametrize("shape", ROUTES, ids=str)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    yield module
    module.cuda.synchronize()
    module.cuda.empty_cache()


def bits(torch, *shape, dtype=None):
    """Zeros and ones, few enough that float16 holds every sum exactly."""
    return (torch.rand(shape, device="cuda") < 0.2).to(dtype or torch.half)


def want(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def test_bfloat16_is_not_read_as_float16(torch):
    eye = torch.eye(64, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(mb.gemm(1.5 * eye, eye), 1.5 * eye)


@pytest.mark.parametrize(
    "name", ["half", "bfloat16", "float", "tf32", "double", "float8_e4m3fn", "float8_e5m2", "int8"]
)
@pytest.mark.parametrize("positive", [False, True])
def test_many_waves_of_each_type_with_no_copy(torch, name, positive):
    dtype, precision = (
        getattr(torch, name.replace("tf32", "float")),
        name * (name == "tf32") or None,
    )
    a, b = (torch.randn(3, n, 1008, device="cuda") * 9 for n in (1500, 1336))
    a, b = ((x.abs() if positive else x).to(dtype) for x in (a, b))
    out = mb.gemm(a, b.mT, precision=precision)
    assert mb.check(out, a, b.mT, precision=precision).worst <= 1
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    again = mb.gemm(a, b.mT, precision=precision)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
    assert torch.equal(again, out)


@pytest.mark.parametrize(
    "choice", [*CHOICES, Choice(128, 176, "a", True), Choice(256, 144)], ids=str
)
def test_each_setting_over_many_waves(torch, choice):
    a, b, c = bits(torch, 2, 2000, 520), bits(torch, 2, 520, 2408), bits(torch, 2, 2000, 2408)
    expected = want(a, b) + c
    api.compute(Request.of(a, b, c, c, beta=1), choice)
    assert torch.equal(c, expected)
    for _ in range(2):  # with no c, some results are stored late
        assert torch.equal(mb.matmul(a, b, version=choice), want(a, b))


@pytest.mark.parametrize("kernel", MENU, ids=str)
@pytest.mark.parametrize(("name", "by_rows"), [("half", 0), ("half", 1), ("float8_e4m3fn", 0)])
def test_every_width_of_every_kernel_on_the_menu(torch, kernel, name, by_rows):
    work, dtype = Work((1, 1, 1), dtype=numpy_dtype(getattr(torch, name))), getattr(torch, name)
    cfg = config_of(work, kernel)
    for i, width in enumerate(range(cfg.unit, cfg.widest + 1, cfg.unit)):
        m, n = (9 * width - 8, 4000)[:: 1 if kernel.swap else -1]
        a, b = bits(torch, m, 272, dtype=dtype), bits(torch, n, 272, dtype=dtype).T
        b = b.contiguous() if by_rows else b
        choice = replace(kernel, tile_n=width, shares=[*CLUSTERS][i % len(CLUSTERS)])
        assert torch.equal(mb.matmul(a, b, version=choice).double(), a.double() @ b.double()), width


@pytest.mark.parametrize("fused", [False, True])
def test_a_new_length_gives_the_bits_that_planning_would(torch, fused):
    x, weight = (torch.randn(rows, 4096, device="cuda").bfloat16() for rows in (1400, 1024))
    scales = torch.rand(1400, 1, device="cuda")

    def layer(m):
        options = {"bias": x[0, :1024], "scale_a": scales[:m], "alpha": m} if fused else {}
        return mb.gemm(x[:m], weight.T, **options)

    lengths = 5, 3, 40, 129, 300, 1400
    with ThreadPoolExecutor(1) as fresh_thread:
        filled = [layer(lengths[0]), *fresh_thread.map(layer, lengths[1:])]
    for m, got in zip(lengths, filled, strict=True):
        replay.forget()
        assert torch.equal(layer(m), got)
        assert fused or mb.check(got, x[:m], weight.T).worst <= 1


def test_precompile_forks_beside_a_live_context(torch):
    a, b = bits(torch, 300, 256, dtype=torch.float32), bits(torch, 256, 512, dtype=torch.float32)
    tilings = portable_tilings.tilings(np.dtype(np.float32), False, HOPPER)
    kernels = len(tilings) + 2  # two are for one row
    assert mb.precompile(a, b, activation=abs_of) == 2 * kernels + 1  # split too; and the sum
    assert torch.equal(mb.gemm(a, b, activation=abs_of), want(a, b))


def abs_of(x):
    return abs(x)


@pytest.mark.parametrize("seed", range(70))
def test_any_strides_and_offsets_twice_over(seed):
    """CuPy has negative strides. The second round replays the first at other addresses."""
    cupy = pytest.importorskip("cupy")
    views, larger, expected = awkward_case(seed)
    kept = []
    for _ in range(2):
        memory = {name: cupy.asarray(x.view(np.uint8)) for name, x in larger.items()}
        there = {
            name: cupy.ndarray(
                x.shape,
                x.dtype,
                memory[name].data + (address_of(x) - address_of(larger[name])) * bool(x.size),
                x.strides,
            )
            for name, x in views.items()
        }
        mb.gemm(**there, beta="c" in views)
        kept.append(memory)
    views["out"][...] = expected
    for memory in kept:
        for name, array in larger.items():
            got = memory[name].get().view(array.dtype)
            np.testing.assert_array_equal(got.astype("f8"), array.astype("f8"))


@routes
def test_each_call_has_its_own_alpha_and_beta(torch, shape):
    m, n, k = shape
    a, b, c = bits(torch, m, k), bits(torch, k, n), bits(torch, m, n)
    numbers = (2, 3), (0.5, -2), (-1, 0.25), (2, 3)
    results = [mb.gemm(a, b, c, alpha=x, beta=y, out_dtype=torch.float) for x, y in numbers]
    for (alpha, beta), got in zip(numbers, results, strict=True):
        assert torch.equal(got, alpha * want(a, b).float() + beta * c.float())


@pytest.mark.parametrize("name", ["float8_e4m3fn", "int8"])
@pytest.mark.parametrize("shape", [(2500, 3000, 528), (16, 4096, 512), *ROUTES[1:]], ids=str)
def test_scales_are_read_when_the_kernel_runs(torch, name, shape):
    """At new addresses; in a graph; and just after the kernel that wrote them."""
    m, n, k = shape
    a, b = bits(torch, m, k), bits(torch, n, k).T
    sums, a, b = want(a, b).float(), a.to(getattr(torch, name)), b.to(getattr(torch, name))

    def scaled(of_a, of_b):
        return mb.gemm(a, b, scale_a=of_a, scale_b=of_b, out_dtype=torch.float)

    def eighths(*sides):
        return torch.randint(1, 32, sides, device="cuda") / 8

    pairs = [(eighths(m, 1), eighths(n)) for _ in range(2)] + [(eighths(), 0.5)]
    for of_a, of_b in pairs:
        assert torch.equal(scaled(of_a, of_b), sums * of_a * of_b)
    (of_a, of_b), graph = pairs[0], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = scaled(of_a.mul_(2), of_b)
    for _ in range(2):
        graph.replay()
        assert torch.equal(out, sums * of_a * of_b)


@routes
def test_a_repeated_call_sees_new_arrays_aliases_and_scalars(torch, shape):
    m, n, k = shape
    kept = []
    for alpha in 1, 1, 2, 2, 1:
        a, b, c, bias = bits(torch, m, k), bits(torch, k, n), bits(torch, m, n), bits(torch, n)
        kept += a, b, c, bias
        expected = alpha * want(a, b) + c + bias
        assert torch.equal(mb.gemm(a, b, c, alpha=alpha, beta=1, bias=bias), expected)
        assert torch.equal(mb.gemm(a, b, c, alpha=alpha, beta=1, bias=bias, out=c), expected)


def test_a_repeated_call_notices_overlap_and_misalignment(torch):
    memory, y = bits(torch, 2048 * 2048 + 8), bits(torch, 2048, 2048)
    x, shifted = (memory[at : at + 2048 * 2048].view(2048, 2048) for at in (0, 1))
    for a, b, out in (x, x, y * 0), (x, y, y * 0), (shifted, y, y * 0), (x, y, x):
        expected = want(a, b)
        assert torch.equal(mb.matmul(a, b, out=out), expected)


@routes
def test_a_side_stream_behind_a_slow_writer_and_no_waiting(torch, shape):
    m, n, k = shape
    a, b, later = bits(torch, m, k), bits(torch, k, n), bits(torch, m, k)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        mb.gemm(a, b, alpha=3)
        torch.cuda._sleep(3_000_000_000)
        results = [mb.gemm(a.copy_(later), b, alpha=2) for _ in range(2)]  # planned, then replayed
        assert not stream.query()
        assert all(torch.equal(result, 2 * want(later, b)) for result in results)


@routes
@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_replayed_after_a_changes(torch, shape, warm):
    m, n, k = shape
    a, b, graph = bits(torch, m, k), bits(torch, k, n), torch.cuda.CUDAGraph()
    options = {"activation": lambda x: x + warm + m}  # so that a cold call really compiles
    if warm:
        mb.gemm(a, b, **options)
    with torch.cuda.graph(graph):
        out = mb.gemm(a, b, **options)
    for _ in range(2):
        mb.gemm(a * 0, b, **options)
        a.copy_(bits(torch, m, k))
        graph.replay()
        assert torch.equal(out, want(a, b) + warm + m)


@routes
def test_many_threads_each_on_its_own_stream(torch, shape):
    m, n, k = shape
    together = threading.Barrier(4, timeout=60)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b = bits(torch, m, k), bits(torch, k, n)
            together.wait()
            return all(torch.equal(x, want(a, b)) for x in [mb.gemm(a, b) for _ in range(50)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_thread_that_has_never_used_cuda(torch):
    pairs = [(bits(torch, 64, 64), bits(torch, 64, 64)) for _ in range(2)]
    for a, out in pairs:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(mb.gemm, a, a, out=out).result()
        assert torch.equal(out, want(a, a))


@pytest.mark.parametrize("shape", [(4096, 4096, 64), (512, 512, 32768)], ids=str)
def test_the_same_bits_200_times(torch, shape):
    m, n, k = shape
    a, b = (torch.randn(side, device="cuda").bfloat16() for side in ((m, k), (k, n)))
    first = mb.gemm(a, b)
    assert mb.check(first, a, b).worst <= 1
    assert all(torch.equal(mb.gemm(a, b), first) for _ in range(200))


@pytest.mark.parametrize(
    "choice", [Choice(64, 64), Choice(128, 256, "b"), Choice(splits=4)], ids=str
)
def test_overlapping_launches_wait_for_what_they_read_and_overwrite(torch, choice):
    x, y = bits(torch, 1024, 1024), torch.empty(1024, 1024, device="cuda").half()
    shift, expected = torch.eye(1024, device="cuda").half().roll(1, 0), x.roll(200, 0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(100):
            mb.matmul(shift, mb.matmul(shift, x, out=y, version=choice), out=x, version=choice)
    graph.replay()
    assert torch.equal(x, expected)


@routes
def test_the_debug_launch_runs_the_default_path(torch, shape):
    m, n, k = shape
    a, b = bits(torch, m, k), bits(torch, k, n)
    for version in None, Choice(128, 64, "b", alternate=True):
        assert torch.equal(mb.matmul(a, b, version=version, debug=True), want(a, b))


def test_gradients_are_never_lost_in_silence(torch):
    a, weight = bits(torch, 8, 8), torch.nn.Parameter(bits(torch, 8, 8))
    for name in "b", "c", "bias", "out":
        arguments = {"a": a, "b": a.clone(), name: weight, "beta": int(name == "c")}
        with torch.no_grad():
            mb.gemm(**arguments)
        with pytest.raises(ValueError, match=f"{name} requires gradients"):
            mb.gemm(**arguments)
    mb.gemm(a, a)
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(ValueError, match="a requires gradients"):
        mb.gemm(forward.make_dual(a, a), a)


def test_overwriting_what_a_backward_pass_saved_is_noticed(torch):
    a, saved = bits(torch, 8, 8), bits(torch, 8, 8)
    for _ in range(2):
        loss = (a.clone().requires_grad_() * saved).sum()
        mb.gemm(a, a, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((2**24 + 8, 8), (8, 8)),
        ((8, 8), (8, 2**24 + 8)),
        ((66000, 8), (8, 33000)),
        ((70000, 3, 5), (70000, 5, 7)),
        ((3, 33000, 8), (3, 8, 33000)),
        ((66000, 0), (0, 33000)),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["half", "float"])
@pytest.mark.xdist_group("large")
def test_past_the_grid_and_past_32_bit_offsets(torch, first, second, name):
    a, b = (bits(torch, *side, dtype=getattr(torch, name)) for side in (first, second))
    out = mb.gemm(a, b, bias=b.new_ones(1))
    assert 1 <= out.min() <= out.max() <= 9
    assert torch.equal(out[..., -300:, -300:], a[..., -300:, :] @ b[..., -300:] + 1)
    last = out[..., -300:, -300:].clone()
    mb.gemm(a, b, out, beta=-1, out=out)
    assert out.min() == out.max() == -1 < last.min()


@routes
def test_cupy_on_its_current_stream_and_in_a_graph(shape):
    cupy, (m, n, k) = pytest.importorskip("cupy"), shape
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b, out = (cupy.ones(side, cupy.float16) for side in ((m, k), (k, n), (m, n)))
        assert (mb.gemm(a, b, out=out) == k).all()
        stream.begin_capture()
        mb.gemm(a, b, out=out)
        graph = stream.end_capture()
        a *= 2
        graph.launch(stream)
        assert (out == 2 * k).all()


@routes
def test_numba_arrays_on_different_streams(torch, shape):
    from numba import cuda

    (m, n, k), streams = shape, [cuda.stream() for _ in "abc"]
    a, b, out = (
        cuda.to_device(np.ones(side, "f2"), stream)
        for side, stream in zip(((m, k), (k, n), (m, n)), streams, strict=True)
    )
    mb.gemm(a, b, out=out)
    twos, zeros = (cuda.to_device(np.full((m, k), x, "f2")) for x in (2, 0))
    cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(streams[0].handle))):
        torch.cuda._sleep(3_000_000_000)
    a.copy_to_device(twos, stream=streams[0])
    mb.gemm(a, b, out=out)
    a.copy_to_device(zeros, stream=streams[0])
    assert not torch.cuda.ExternalStream(int(streams[2].handle)).query()
    cuda.synchronize()
    assert (out.copy_to_host() == 2 * k).all()


def test_an_activation_has_its_own_values_at_a_new_length(torch):
    """Each layer is first seen at one length, and compiled for another after `shift` has moved."""
    b = torch.ones(64, 1024, device="cuda", dtype=torch.half)
    for m in 16, 4096:
        for shift in 1, 2:
            found = mb.gemm(b.new_ones(m, 64), b, activation=lambda x: x + shift)  # noqa: B023
            assert (found == 64 + shift).all()

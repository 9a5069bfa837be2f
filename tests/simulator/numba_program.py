"""An ordinary Numba program that checks itself. `test_numba_programs.py` starts it with `run`."""

import io
import json
import math
import pickle
from contextlib import redirect_stderr

import numba
import numpy as np
import pytest
from numba import cuda, float32, int32, void
from numba.cuda import libdevice, random

import matmul_book as mb


@cuda.jit
def double(out, x):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = 2 * x[i]


@cuda.jit
def total(out, x):
    cuda.atomic.add(out, 0, x[cuda.grid(1)])


def check_launches_with_a_stream_and_shared_bytes():
    @cuda.jit
    def reverse(x):
        s = cuda.shared.array(0, float32)
        s[cuda.threadIdx.x] = libdevice.fabsf(x[cuda.threadIdx.x])
        cuda.syncthreads()
        x[cuda.threadIdx.x] = s[s.size - 1 - cuda.threadIdx.x]

    stream, host = cuda.stream(), cuda.pinned_array(8, np.float32)
    host[:] = -np.arange(8)
    with stream.auto_synchronize():
        x = cuda.to_device(host, stream=stream)
        reverse[1, 8, stream, 32](x)
        x.copy_to_host(host, stream=stream)
    assert host.tolist() == [7, 6, 5, 4, 3, 2, 1, 0]
    with pytest.raises(TypeError, match="a stream is 0 or"):
        reverse[1, 8, 32](x)
    with pytest.raises(ValueError, match="at most 49,152 shared bytes"):
        reverse[1, 8, 0, 65536](x)
    with pytest.raises(ValueError, match="at most 49,152 shared bytes"):
        cuda.jit(lambda: cuda.shared.array(1, float32))[1, 1, 0, 49152]()
    with pytest.raises(ValueError, match="no launch configuration"):
        reverse(x)


def check_a_kernel_can_be_sent_to_a_process():
    assert pickle.loads(pickle.dumps(double)) is double


def check_forall():
    x, out = np.arange(1100.0), np.zeros(1100)
    double.forall(0)(out, x)
    assert not out.any()
    double.forall(x.size)(out, x)
    assert (out == 2 * x).all()
    with pytest.raises(mb.BadAccess, match=r"x\[\d+\] is outside"):  # it rounds up to whole blocks
        total.forall(10)(out, x[:10])


def check_each_host_array_is_copied_there_and_back():
    @cuda.jit
    def shift(x, out):
        out[cuda.grid(1)] = x[cuda.grid(1) - 1]

    x = np.arange(4)
    shift[1, 4](x, x)
    assert x.tolist() == [3, 0, 1, 2]
    with pytest.raises(mb.Race, match=r"numba_program\.py:\d+  out\[cuda"):
        shift[1, 4](*[cuda.to_device(x)] * 2)
    shift[1, 4](x, cuda.In(x))
    assert x.tolist() == [3, 0, 1, 2]
    with pytest.raises(ValueError, match="non-contiguous"):
        shift[1, 2](x[::2], x)


def check_signatures_convert():
    @cuda.jit("int32(int32)", device=True)
    @numba.njit
    def whole(x):
        return x

    def store(out, x):
        out[0], out[1] = x, whole(25 * x)

    for signature in "void(f8[::1], f4)", void(numba.float64[::1], float32), "(f8[::1], f4)":
        out, kernel = cuda.device_array(4), cuda.jit(signature)(store)
        kernel[1, 1](out, 0.1)
        assert (out[0], out[1]) == (float(np.float32(0.1)), 2)
        with pytest.raises(TypeError, match="array of float32"):
            kernel[1, 1](np.zeros(2, np.float32), 1)
        with pytest.raises(TypeError, match="with gaps"):
            kernel[1, 1](out[::2], 1)
    either = cuda.jit([(int32[:], int32), (float32[:], float32)])(store)
    either[1, 1](integers := np.zeros(2, np.int32), 2**32 + 1)
    assert integers.tolist() == [1, 25]
    with pytest.raises(TypeError, match="cannot return a value"):
        cuda.jit("f4(f4[:], f4)")(store)


def check_globals_are_read_once_for_each_type():
    scale, table = 1, np.ones(1)

    def store(out):
        out[0] = scale * table[0]

    lazy, eager, found = cuda.jit(store), cuda.jit("void(f8[:])")(store), []
    for kernel, dtype in (lazy, "f8"), (lazy, "f8"), (lazy, "f4"), (eager, "f8"):
        scale, table[0] = scale + 1, table[0] * 10
        kernel[1, 1](out := np.zeros(1, dtype))
        found.append(out[0])
    assert found == [20, 20, 4000, 1]


def check_a_launch_that_fails_keeps_no_globals():
    @cuda.jit
    def store(out, more=2):
        out[0] = DEFINED_LATER + more  # noqa: F821

    with pytest.raises(NameError, match="DEFINED_LATER"):
        store[1, 1](np.zeros(1))
    globals()["DEFINED_LATER"] = 1
    store[1, 1](out := np.zeros(1))
    assert out[0] == 3


def check_a_kernel_cannot_do_the_hosts_work():
    with pytest.raises(TypeError, match=r"call cuda\.syncthreads"):
        cuda.jit(lambda: cuda.synchronize())[1, 1]()
    with pytest.raises(TypeError, match="cannot launch double"):
        cuda.jit(lambda x: double[1, 1](x, x))[1, 1](np.ones(1))


def check_device_arrays_are_apart_from_the_hosts():
    host = np.arange(12.0).reshape(3, 4)
    x = cuda.to_device(host)
    host[:] = 0
    double[1, 4](x[0], x[2])
    x[1, 1:] = 7
    assert np.asarray(x).tolist() == [[16, 18, 20, 22], [4, 7, 7, 7], [8, 9, 10, 11]]
    assert (x.T.shape, x.ravel()[5], x.reshape(2, 6)[1, 0], len(x)) == ((4, 3), 7, 7, 3)
    assert cuda.device_array_like(host.T).is_f_contiguous()
    assert isinstance(x, cuda.devicearray.DeviceNDArray)
    with pytest.raises(TypeError, match="unsupported operand"):
        x + 1
    with pytest.raises(TypeError, match="incompatible dtype"):
        x.copy_to_device(host.astype(np.float32))
    with pytest.raises(ValueError, match="incompatible strides"):
        x.copy_to_host(np.asfortranarray(host))
    with pytest.raises(TypeError, match="Python objects"):
        cuda.to_device([None])


def check_mapped_arrays_are_shared():
    for x in cuda.mapped_array(4), cuda.managed_array(4), cuda.mapped_array_like(np.ones(4)):
        x[:] = 1
        double[1, 4](x, x)
        assert x.tolist() == x.copy_to_host().tolist() == [2] * 4
    with cuda.mapped(host := np.ones(4)) as x, cuda.pinned(host):
        double[1, 4](x, x)
    assert (host == 2).all()


def check_a_record_is_an_argument():
    @cuda.jit
    def add(pair):
        pair.b += pair.a

    pairs = np.array([(1, 2.5)], [("a", "i8"), ("b", "f8")])
    add[1, 1](pairs[0])
    assert pairs["b"] == 3.5


def check_unwritten_memory_is_diagnosed():
    @cuda.jit
    def set_flag(flag):
        cuda.atomic.exch(flag, 0, 1)

    x, ones = cuda.device_array(8), np.ones(4)
    with pytest.raises(mb.BadAccess, match=r"out\[0\] is read, but nothing has written it"):
        total[1, 4](x, ones)
    with pytest.raises(mb.BadAccess, match=r"cuda\.to_device\(np\.zeros"):
        total[1, 4](x, ones)
    total[1, 4](zeros := cuda.to_device(np.zeros(8)), ones)  # as that advises
    assert zeros[0] == 4
    with pytest.raises(mb.BadAccess, match="the host reads"):
        x.copy_to_host()
    double[1, 4](x[2:], ones)
    (copy := cuda.device_array(8)).copy_to_device(x)
    for partly in x, copy:
        total[1, 4](out := np.zeros(1), partly[2:6])
        assert out[0] == 8
        with pytest.raises(mb.BadAccess, match=r"x\[4\] is read, but nothing has written it"):
            total[1, 5](out, partly[2:])
        with pytest.raises(mb.BadAccess, match="the host reads"):
            partly[0]
    with redirect_stderr(said := io.StringIO()):
        assert np.isnan(x.copy_to_host()).sum() == 4
    assert "numba_program.py" in said.getvalue()
    assert "nothing has written 4 of the 8 elements" in said.getvalue()
    set_flag[1, 4](flag := cuda.device_array(1, np.int32))
    assert flag[0] == 1


def check_the_device_and_its_events():
    device = cuda.get_current_device()
    assert cuda.is_available()
    assert (device.compute_capability, device.WARP_SIZE) == ((9, 0), 32)
    assert list(cuda.gpus) == [cuda.select_device(0)] == [cuda.current_context().device]
    with pytest.raises(IndexError, match="no device 1"):
        cuda.select_device(1)
    start, end = cuda.event(), cuda.event()
    start.record()
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(end)
    end.record()
    cuda.synchronize()
    with redirect_stderr(said := io.StringIO()):
        assert cuda.event_elapsed_time(start, end) > 0
    assert "events time the simulator" in said.getvalue()


def check_what_stays_out_is_refused_by_name():
    on_device = cuda.to_device(np.ones(1))

    @cuda.jit
    def capture(out):
        out[0] = on_device[0]

    with pytest.raises(NotImplementedError, match=r"cuda\.reduce"):
        cuda.reduce(math.hypot)
    with pytest.raises(NotImplementedError, match=r"double\.inspect_asm"):
        double.inspect_asm()
    with pytest.raises(NotImplementedError, match="on_device"):
        capture[1, 1](np.ones(1))
    with pytest.raises(NotImplementedError, match="vectorize"):
        numba.vectorize(["f4(f4)"], target="cuda")


def check_the_packages_own_calls_take_device_arrays():
    out = cuda.device_array(4)
    mb.simulate(mb.Launch(double, 1, 4, (out, cuda.to_device(np.ones(4)))))
    assert (out.copy_to_host() == 2).all()
    a = cuda.to_device(np.ones((8, 8), np.float16))
    assert (mb.matmul(a, a, version="v0").copy_to_host() == 8).all()
    c = cuda.device_array_like(a)
    assert mb.matmul(a, a, out=c, version="v0") is c
    mb.check(c, a, a)


@cuda.jit
def draw(states, out):
    i = cuda.grid(1)
    out[i, 0] = random.xoroshiro128p_uniform_float32(states, i)
    out[i, 1] = random.xoroshiro128p_uniform_float64(states, i)
    out[i, 2] = random.xoroshiro128p_normal_float32(states, i)
    out[i, 3] = random.xoroshiro128p_normal_float64(states, i)


if __name__ == "__main__":
    checks = [function for name, function in globals().items() if name.startswith("check_")]
    for check in checks:
        check()
    drawn = np.zeros((3, 4))
    draw[1, 3](random.create_xoroshiro128p_states(3, seed=7, subsequence_start=2), drawn)
    print(json.dumps({"checks": len(checks), "drawn": drawn.tolist()}))

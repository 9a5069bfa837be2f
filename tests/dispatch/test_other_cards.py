"""What a reader sees on a card that is no Hopper. The cards here are only descriptions."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

import matmul_book as mb
from matmul_book import figures, parts
from matmul_book.benchmark import bench, results
from matmul_book.dispatch import backends, replay
from matmul_book.general import portable
from matmul_book.gpu import probe
from matmul_book.gpu.probe import ARCH_VARIABLE, Gpu, find_gpu, standing_in
from matmul_book.layouts.hardware import BLACKWELL, HOPPER, Architecture
from matmul_book.simulator.workspace import Workspace
from support import assert_same, exact, operands, small

A, B = operands(8, 16, 24)
H100 = Gpu(0, "H100", HOPPER, 132, 50 << 20)


@pytest.fixture
def card(monkeypatch):
    def fit(name, capability):
        gpu = Gpu(0, name, Architecture.of_card(capability), 40, 4 << 20)
        monkeypatch.setattr(backends, "find_gpu", lambda ordinal=None: gpu)
        monkeypatch.setattr(backends, "_said", set())
        return gpu

    return fit


@pytest.mark.parametrize(("name", "capability"), [("A100", 80), ("B200", 100), ("RTX 5090", 120)])
def test_asking_for_v4_on_the_gpu_says_why_not_and_what_else(name, capability, card):
    arch = card(name, capability).arch
    with pytest.raises(mb.Unavailable) as caught:
        mb.matmul(A, B, version="v4", backend="gpu")
    assert str(caught.value) == (
        f"the {name} is {arch}, and this kernel uses wgmma, which only sm_90a (an H100 "
        'or H200) has; use version="p3" on this card, or backend="simulator"'
    )


@pytest.mark.parametrize(
    ("capability", "name", "family", "features"),
    [
        (89, "sm_89", "Ada", set()),
        (90, "sm_90a", "Hopper", {"wgmma", "setmaxnreg"}),
        *((c, f"sm_{c}a", "Blackwell", {"tcgen05", "setmaxnreg"}) for c in (100, 103, 110)),
        *((c, f"sm_{c}a", "Blackwell", {"setmaxnreg"}) for c in (120, 121)),
        (130, "sm_130", None, set()),
    ],
)
def test_a_card_is_known_by_its_features(capability, name, family, features):
    arch = Architecture.of_card(capability)
    assert (str(arch), arch.family, arch.features) == (name, family, features)
    assert arch.includes(BLACKWELL) == ("tcgen05" in features)
    assert arch.includes(HOPPER) == ("wgmma" in features)
    assert not Architecture(capability).features


@pytest.mark.parametrize(("capability", "instead"), [(90, "v4"), (120, "p3")])
def test_asking_for_b4_without_tcgen05_says_why_not_and_what_else(capability, instead, card):
    card("card", capability)
    words = f'tcgen05, which only sm_100a, sm_103a and sm_110a have .*use version="{instead}"'
    with pytest.raises(mb.Unavailable, match=words):
        mb.matmul(A, B, version="b4", backend="gpu")


@pytest.mark.compiler
@pytest.mark.parametrize(("rows", "cleared"), [(1023, True), (1024, False)])
def test_bit_85_of_a_small_tensors_map_is_cleared_and_stays_so(rows, cleared, monkeypatch):
    from matmul_book.gpu import driver

    def write(tensor_map, address):  # as a driver that encodes the map afresh would
        ctypes.memset(tensor_map.address, 255, 128)
        return (0,)

    def zero_bits():
        return (1 << 1024) - 1 - int.from_bytes(ctypes.string_at(encoded.address, 128), "little")

    monkeypatch.setattr(driver.TensorMap, "_write", write)
    fields = parts.TensorMap(np.zeros((rows, 64), "f2"), (8, 64)).fields
    encoded = driver.TensorMap.of(fields, 0, blackwell=True)
    for address in 2048, 4096, 2048:
        encoded.point_at(address)
        assert zero_bits() == cleared << 85


def test_auto_says_once_that_it_simulates(card, capsys):
    card("A100", 80)
    for _ in range(2):
        assert_same(mb.matmul(A, B, version=small("v1")), exact(A, B))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("matmul_book: running in the CPU simulator, because the A100 is sm_80")
    assert '"p3"' in line


def test_after_where_nothing_more_is_said(card, capsys):
    card("T4", 75)
    mb.where()
    a, b = operands(8, 8, 8, mb.bfloat16)
    for version in small("v1"), mb.configure("p1", tile_m=64, tile_n=64, tile_k=16):
        assert_same(mb.matmul(a, b, version=version), exact(a, b))
    said = capsys.readouterr()
    assert said.out.startswith("Kernels run on: T4, or the CPU simulator if they use what sm_75")
    assert said.err == ""


@pytest.mark.parametrize("version", ["v0", None])
def test_a_card_older_than_the_compiler_gets_the_simulator(version, card, monkeypatch, capsys):
    card("V100", 70)
    monkeypatch.setattr(probe, "_oldest_target", lambda: Architecture(75))
    reason = "the V100 is sm_70, and this compiler supports nothing before sm_75"
    assert_same(mb.matmul(A, B, version=version), exact(A, B))
    mb.run(mb.configure("v0").launch(A, B, c := np.zeros((8, 16), A.dtype)))
    assert_same(c, exact(A, B))
    mb.where()
    said = capsys.readouterr()
    assert said.err == f"matmul_book: running in the CPU simulator, because {reason}.\n"
    assert said.out == f"Kernels run on: the CPU simulator, because {reason}\n"
    with pytest.raises(mb.Unavailable, match=f"{reason}.*cu12"):
        mb.matmul(A, B, version=version, backend="gpu")


@pytest.mark.compiler
def test_the_compiler_names_its_oldest_target():
    cuda_13 = probe.compiler_version().startswith("CUDA 13")
    assert probe._oldest_target() == Architecture(75 if cuda_13 else 50)


@pytest.mark.compiler
def test_another_release_of_numba_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(probe.metadata, "version", lambda name: "0.22.2")
    with pytest.raises(mb.Unavailable, match=r"numba-cuda is 0\.22\.2.*pip install"):
        probe._require_numba_cuda()


def test_a_t4_is_told_about_bfloat16(card):
    card("T4", 75)
    with pytest.raises(mb.Unavailable, match=r'arrived with sm_80.*bfloat16.*"p3" in float16'):
        mb.matmul(*operands(8, 8, 8, mb.bfloat16), version="p3", backend="gpu")


@pytest.mark.parametrize(("capability", "dtype"), [(75, "float16"), (80, "bfloat16")])
def test_timeit_takes_the_type_that_the_card_has(capability, dtype, card, monkeypatch, capsys):
    gpu, timed = card("card", capability), []

    def compare(contenders, inputs, method):
        timed.append((list(contenders), inputs))
        return {name: {"burst": (1.0,)} for name in ("cuBLAS", *contenders)}

    monkeypatch.setattr(bench, "find_gpu", lambda: gpu)
    monkeypatch.setattr(bench, "make_inputs", lambda shape, dtype: dtype)
    monkeypatch.setattr(bench, "compare", compare)
    mb.timeit("p1", "p3", None)
    monkeypatch.setattr(bench.estimating, "print_estimates", lambda found, *_: dict(found))
    assert list(mb.timeit("p3", "v4").estimates) == ["p3", "v4"]
    assert timed == [(["p1", "p3", "tuned"], dtype)]
    first, *_, last, _ = capsys.readouterr().out.splitlines()
    assert first == "4096³, timed on: card"
    assert last.startswith("Nothing was timed")
    assert "wgmma" in last


def test_a_large_v4_that_would_be_simulated_names_p3(card):
    card("A100", 80)
    a = np.broadcast_to(np.float16(1), (4096, 4096))
    with pytest.raises(ValueError, match=r'too big to simulate.*version="p3"'):
        mb.matmul(a, a, version="v4")


@pytest.mark.parametrize("capability", [75, 80, 86, 100, 120])
def test_with_no_version_the_card_gets_the_portable_kernel(capability, card, monkeypatch):
    """The simulator takes the card's place, and refuses instructions and memory that it lacks."""
    gpu, kernels, run = card("card", capability), [], Workspace.run
    real = replay.workspace_for

    def as_that_card(chosen, *args):
        assert chosen is gpu
        return real(None, *args)

    def run_and_note(self, launch):
        kernels.append(launch.kernel)
        run(self, launch)

    monkeypatch.setattr(replay, "workspace_for", as_that_card)
    monkeypatch.setattr(Workspace, "arch", property(lambda _: gpu.arch, lambda *_: None))
    monkeypatch.setattr(Workspace, "run", run_and_note)
    assert_same(mb.matmul(A, B), exact(A, B))
    assert kernels == [portable.kernel]


def test_a_card_stands_in_for_an_earlier_one():
    t4 = standing_in(H100, "sm_75")
    assert (t4.name, str(t4.arch), t4.arch.shared_bytes) == ("H100 as sm_75", "sm_75", 65536)
    assert not t4.arch.includes(Architecture(80))
    assert not standing_in(H100, "sm_90").arch.includes(HOPPER)
    assert standing_in(H100, "sm_90a") == H100


@pytest.mark.parametrize(
    ("gpu", "name", "words"),
    [
        (H100, "t4", "unknown arch 't4'"),
        (H100, "sm_120", "lacks"),
        (replace(H100, arch=Architecture(86)), "sm_80", "shared memory"),
    ],
)
def test_but_not_for_one_that_has_more(gpu, name, words):
    with pytest.raises(ValueError, match=f"{ARCH_VARIABLE}.*{words}"):
        standing_in(gpu, name)


@pytest.mark.compiler
def test_its_ptx_is_the_earlier_cards_and_its_machine_code_its_own():
    from matmul_book.gpu.compiler.compile import compile_launch

    launch = mb.configure("p1", tile_m=64, tile_n=64).launch(*np.zeros((3, 8, 8), np.float16))
    plain, acted = (
        compile_launch(launch, arch).report
        for arch in (Architecture(75), standing_in(H100, "sm_75").arch)
    )
    assert ".target sm_75" in acted.ptx
    assert (b"-arch sm_75" in plain.cubin, b"-arch sm_90a" in acted.cubin) == (True, True)


@pytest.mark.gpu
def test_the_variable_reaches_the_real_card(monkeypatch):
    monkeypatch.setenv(ARCH_VARIABLE, "sm_86")
    assert find_gpu().name.endswith(" as sm_86")
    with pytest.raises(mb.Unavailable, match='"p3"'):
        mb.matmul(A, B, version="v4", backend="gpu")
    a, b = operands(64, 64, 64)
    c = np.zeros((64, 64), np.float16)
    mb.run(mb.configure("v1").launch(a, b, c))  # too new for it, and so simulated
    assert_same(c, exact(a, b))


def test_a_readers_results_are_drawn_beside_the_books(tmp_path):
    ours, cube = results.load(), (4096,) * 3
    timed = ours.on(cube)
    slower = (
        replace(timed[name], contender=label, burst=(speed, speed), dtype="float16")
        for name, label, speed in (("v1", "p3", 30), (results.CUBLAS, results.CUBLAS, 40))
    )
    path = tmp_path / "mine.json"
    replace(ours, card="<b>T4", measurements=tuple(slower), fingerprints={}).save(path)
    figure = figures.ladder(beside=path)
    assert "30 (75%)" in figure.alt
    assert f"V4 TMA epilogue: {timed['v4'].median():.0f}" in figure.alt
    assert "from the <b>T4, in float16" in figure.caption
    assert "<b>" not in figure._repr_html_() + figure.canvas.svg()
    assert "V4" not in figures.ladder(results=path).alt
    with pytest.raises(ValueError, match="no 'v4' on this problem"):
        figures.ladder(results=path, versions=["v4"])

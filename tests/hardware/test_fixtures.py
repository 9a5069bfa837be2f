"""The simulator against what a real card did."""

import pytest

import matmul_book as mb
from hardware import record
from hardware.record import PROBES, on_gpu


@pytest.fixture(scope="module")
def recorded():
    modules = [path.stem for path in record.FIXTURES.glob("*.npz")]
    return {name: x for module in modules for name, x in record.recorded(module).items()}


@pytest.mark.parametrize("module", record.MODULES)
def test_every_probe_was_recorded_on_a_hopper_card(module):
    found = record.recorded(module)
    assert set(found) == {"card", *record.MODULES[module]}
    assert any(name in str(found["card"]) for name in ("H100", "H200"))


def simulated(name):
    launch, output = PROBES[name]()
    mb.simulate(launch, checks="clipping" not in name)  # a spill is a mistake, and is diagnosed
    return output


@pytest.mark.parametrize("name", PROBES)
def test_the_simulator_matches_bit_for_bit(name, recorded):
    assert simulated(name).tobytes() == recorded[name].tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBES)
def test_this_card_matches_too(name, recorded):
    assert on_gpu(name).tobytes() == recorded[name].tobytes()

"""All the probes. On a Hopper GPU, this writes what they give to fixtures/, a file for each module:

PYTHONPATH=tests python -m hardware.record [probes_numbers ...]
"""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np

import matmul_book as mb
from matmul_book.gpu.probe import find_gpu

FIXTURES = Path(__file__).with_name("fixtures")
MODULES = {
    path.stem: import_module(f"hardware.{path.stem}").PROBES
    for path in sorted(FIXTURES.parent.glob("probes*.py"))
}
PROBES = {name: probe for probes in MODULES.values() for name, probe in probes.items()}


def on_gpu(name):
    launch, output = PROBES[name]()
    mb.run(launch, backend="gpu")
    return output


def recorded(module):
    with np.load(FIXTURES / f"{module}.npz") as file:
        return dict(file)


if __name__ == "__main__":
    for module in sys.argv[1:] or MODULES:
        outputs = {name: on_gpu(name) for name in MODULES[module]}
        np.savez_compressed(FIXTURES / module, card=find_gpu().name, **outputs)
        print(f"{len(outputs)} probes from the {find_gpu().name} are in {FIXTURES / module}.npz")

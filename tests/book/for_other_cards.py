"""Runs before each chapter under `pytest --nbval --cards`, as its PYTHONSTARTUP file.

All that the chapter would start on one of those cards is compiled for it, and a failure fails the
cell. What a card has no instruction for is passed over, since there the simulator takes it.
"""


def _install():
    import contextlib
    import os

    import numpy as np

    import matmul_book as mb
    from matmul_book.dispatch import repacking
    from matmul_book.dispatch.gemm import api, plan
    from matmul_book.gpu.probe import Gpu
    from matmul_book.gpu.workspace import Workspace
    from matmul_book.layouts.hardware import H100_MULTIPROCESSORS, Architecture

    cards = [Architecture.named(name) for name in os.environ["CARDS_TO_COMPILE_FOR"].split()]
    run, compute = mb.run, api.compute

    class Compiling(Workspace):
        def holds(self, matrix):
            return True

        def empty(self, shape, dtype):
            return np.empty(shape, dtype)

        def run(self, launch):
            mb.compile_report(launch, str(self.arch))

    def run_and_compile(launch, **options):
        run(launch, **options)  # first, as some chapters show its errors
        for arch in cards * (options.get("backend") != "simulator"):
            with contextlib.suppress(mb.UnsupportedInstruction):
                mb.compile_report(launch, str(arch))

    def compute_and_compile(request, version=None, backend="auto", *args, **options):
        result = compute(request, version, backend, *args, **options)
        wanted = mb.configure(version) if isinstance(version, str) else version
        problem, _ = request.with_result()
        for arch in cards * (backend != "simulator" and result.size > 0):
            if arch.includes(plan.needs(problem, wanted)):
                space = Compiling(Gpu(0, "", arch, H100_MULTIPROCESSORS, 0))
                repacking.multiply(space, plan.family_on(arch, problem, wanted), problem)
        return result

    mb.run, api.compute = run_and_compile, compute_and_compile


_install()

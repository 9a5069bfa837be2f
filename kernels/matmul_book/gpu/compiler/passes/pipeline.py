"""Numba's passes with two of ours among them, for kernels that it cannot compile alone."""

from typing import Any

from numba.cuda.compiler import CUDACompiler
from numba.cuda.core.compiler_machinery import FunctionPass, register_pass
from numba.cuda.core.untyped_passes import InlineInlinables, ReconstructSSA

from matmul_book.gpu.compiler.passes.device_functions import inline_calls
from matmul_book.gpu.compiler.passes.folding import fold_constants


class _Pass(FunctionPass):
    def __init__(self) -> None:
        super().__init__()


@register_pass(mutates_CFG=True, analysis_only=False)
class _Inline(_Pass):
    _name = "inline_device_functions"

    def run_pass(self, state: Any) -> bool:
        inline_calls(state)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _Fold(_Pass):
    _name = "fold_constants"

    def run_pass(self, state: Any) -> bool:
        fold_constants(state)
        return True


class FoldingCompiler(CUDACompiler):
    def define_pipelines(self) -> Any:
        (passes,) = super().define_pipelines()
        passes.add_pass_after(_Inline, InlineInlinables)
        passes.add_pass_after(_Fold, ReconstructSSA)
        passes.finalize()
        return [passes]

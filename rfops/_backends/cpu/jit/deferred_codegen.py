"""A Numba pipeline for functions that only kernels call, which leaves LLVM's work to the kernel.

Numba optimises each function and generates its machine code, then does both again in every caller.
"""

from copy import copy
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkOnlyLibrary(JITCodeLibrary):
    """Holds LLVM IR for its callers to link, and has no machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class DeferredCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        codegen = copy(self.state.targetctx.codegen())
        # This would write to a variable in the machine code, which only code that uses Python objects reads.
        codegen.set_env = lambda name, environment: None
        self.state.library = _LinkOnlyLibrary(codegen, function.__qualname__)
        return super().compile_extra(function)

"""Device functions: compiled afresh with each kernel, or written out where they are called."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from numba.cuda.core import inline_closurecall, ir, ir_utils, postproc
from numba.cuda.decorators import jit  # use_simulator() replaces cuda.jit
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.extending import typeof_impl

from matmul_book.ptx.bytecode import names_in
from matmul_book.ptx.origins import is_readers, package_of
from matmul_book.ptx.part import PartClass, is_part
from matmul_book.ptx.reach import Jitted, Reach

copies: ContextVar[dict[Any, Any]] = ContextVar("copies")  # for the kernel that is being compiled


@typeof_impl.register(Jitted)
@typeof_impl.register(CUDADispatcher)
def _typeof(function: Any, context: Any) -> Any:
    """What Numba compiled earlier has the globals of that time, and that GPU's instructions."""
    made = copies.get(None)
    if made is None or package_of(function.py_func) == "numba":
        return function._numba_type_
    if function not in made:
        copy = CUDADispatcher(function.py_func, targetoptions=function.targetoptions)
        made[function] = made[copy] = copy
        if not function._can_compile:  # it was given signatures
            for signature in function.nopython_signatures:
                copy.compile_device(signature.args, signature.return_type)
            copy.disable_compile()
    return made[function]._numba_type_


class _Call(NamedTuple):
    block: Any
    position: int
    function: Any


def inline_calls(state: Any) -> None:
    """Put each device function's body in the place of its call.

    Constants then pass in and out of it, and its parts get their own shared memory at each call.
    """
    worker = inline_closurecall.InlineWorker(
        state.typingctx, state.targetctx, state.locals, state.pipeline, state.flags.copy()
    )
    callers: dict[int, tuple[Any, set[FunctionType]]] = {}  # by statement, which is kept alive

    def callers_of(call: _Call) -> set[FunctionType]:
        return callers.get(id(call.block.body[call.position]), (None, set()))[1]

    while True:
        calls = [
            call
            for call in _calls(state.func_ir, bool(state.flags.fastmath))
            if call.function not in callers_of(call)
        ]
        # Numba gives all calls of a function the same `cuda.shared.array`, so it cannot be copied.
        counts = Counter(call.function for call in calls)
        chosen = [call for call in calls if not _declares_shared(call.function)]
        chosen += [call for call in calls if counts[call.function] == 1]
        if not chosen:
            break
        chain = callers_of(chosen[0]) | {chosen[0].function}  # so that recursion ends
        for block in worker.inline_function(state.func_ir, *chosen[0])[1].values():
            callers |= {id(statement): (statement, chain) for statement in block.body}
    _replace_plain_functions(state.func_ir)
    postproc.PostProcessor(state.func_ir).run()


def _declares_shared(function: FunctionType) -> bool:
    return "shared" in names_in(function.__code__)


def _calls(function_ir: Any, fastmath: bool) -> Iterator[_Call]:
    function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)
    for block in function_ir.blocks.values():
        for position, statement in enumerate(block.body):
            call = getattr(statement, "value", None)
            if isinstance(call, ir.expr_types) and call.op == "call" and not call.vararg:
                function = _body_of(callee := _named_by(function_ir, call.func))
                if function and _fits(call, function) and not _rounds_apart(callee, fastmath):
                    yield _Call(block, position, function)


def _rounds_apart(callee: Any, fastmath: bool) -> bool:
    """A body that is written out takes its caller's `fastmath`. One that calls parts must be."""
    if isinstance(callee, FunctionType) or bool(callee.targetoptions.get("fastmath")) == fastmath:
        return False
    return not any(is_part(x) or isinstance(x, PartClass) for _, x in Reach(callee).values)


def _fits(call: Any, function: FunctionType) -> bool:
    """A wrong call is left for Numba to report. Its inliner has no place for *args."""
    try:
        inspect.signature(function).bind(*call.args, **dict(call.kws))
    except TypeError:
        return False
    return not function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)


def _named_by(function_ir: Any, variable: Any) -> Any:
    """The global, or the attribute of a module, that a variable holds. None for anything else."""
    definition = ir_utils.guard(ir_utils.get_definition, function_ir, variable)
    if isinstance(definition, ir.global_types + ir.freevar_types):
        return definition.value
    if isinstance(definition, ir.expr_types) and definition.op == "getattr":
        owner = _named_by(function_ir, definition.value)
        return getattr(owner, definition.attr, None) if isinstance(owner, ModuleType) else None
    return None


def _body_of(callee: Any) -> Any:
    """The Python function to inline. A signature converts the arguments, so it keeps the call."""
    if isinstance(callee, CUDADispatcher | Jitted):
        return callee.py_func if callee._can_compile else None
    plain = isinstance(callee, FunctionType) and is_readers(callee) and not is_part(callee)
    return callee if plain and callee not in cuda_target.typing_context._globals else None


def _replace_plain_functions(function_ir: Any) -> None:
    """A plain function has no type, and Numba wants one even for a name that is not called."""
    statements = [x for block in function_ir.blocks.values() for x in block.body]
    mentions = Counter(variable.name for x in statements for variable in x.list_vars())
    for statement in statements:
        if not isinstance(statement, ir.assign_types):
            continue
        callee = _named_by(function_ir, statement.target)
        if (body := _body_of(callee)) and mentions[statement.target.name] == 1:
            statement.value = ir.Const(None, statement.loc)
        elif body and body is callee and _declares_shared(body):  # so it was not written out
            jitted = copies.get().setdefault(body, jit(device=True)(body))
            statement.value = ir.Global(body.__name__, jitted, statement.loc)

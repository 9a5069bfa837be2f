"""Each operator and function, on each type, against numba-cuda's own typing."""

import cmath
import math
import operator
from itertools import product

import numpy as np
import pytest

from matmul_book.simulator.language.functions import FUNCTIONS
from matmul_book.simulator.language.number_types import BF16, COMPLEX, DTYPES, kind_of, unify

pytestmark = pytest.mark.compiler

KINDS = [kind for kind in DTYPES if kind is not BF16]
OF_TWO = "add iadd sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt eq"
OF_ONE = "sin exp exp2 sqrt floor tanh erf lgamma isnan degrees fabs"
CASES = [
    *((getattr(operator, name), 2) for name in OF_TWO.split()),
    *((getattr(math, name), 1) for name in OF_ONE.split()),
    *((f, 1) for f in (operator.neg, operator.pos, operator.invert, abs, round, int, float, bool)),
    *((f, 2) for f in (math.pow, math.atan2, math.copysign, math.ldexp, min, round, complex)),
    (cmath.exp, 1),
]


@pytest.fixture(scope="module")
def context():
    from numba.cuda.descriptor import cuda_target

    cuda_target.target_context.refresh()
    return cuda_target.typing_context


def numba_type(kind):
    from numba.cuda.np.numpy_support import from_dtype

    return from_dtype(DTYPES[kind])


@pytest.mark.parametrize(("function", "count"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_a_result_has_the_type_that_numba_gives_it(function, count, context):
    callee, compared, wrong = context.resolve_value_type(function), 0, []
    for kinds in product(KINDS, repeat=count):
        if function is min and (bool in kinds or {*kinds} & {*COMPLEX}):  # Numba is slow to refuse
            continue
        try:
            signature = context.resolve_function_type(callee, tuple(map(numba_type, kinds)), {})
        except Exception:  # Numba has many ways to refuse
            continue
        if signature:
            with np.errstate(all="ignore"):
                got = numba_type(kind_of(FUNCTIONS[function](*(kind(1) for kind in kinds))))
            compared += 1
            if got != signature.return_type:
                wrong.append(f"{signature.return_type}, not {got}, of {[*map(numba_type, kinds)]}")
    assert compared
    assert not wrong


def test_types_unify_as_in_numba(context):
    for pair in product(KINDS, repeat=2):
        assert numba_type(unify(pair)) == context.unify_types(*map(numba_type, pair))

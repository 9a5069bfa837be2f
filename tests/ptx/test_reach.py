"""The walk notices any change to what a function reads, and no other."""

import sys
from types import ModuleType

import pytest

from matmul_book.ptx.reach import Reach
from matmul_book.ptx.user_function import UserFunction

PRELUDE = """
import argparse, collections, dataclasses, enum, functools, logging, math, os, time, types
import numpy as np
from numba import cuda
from matmul_book.parts import Part, part
class Plain: pass
class Slotted: __slots__ = "x", "__y"
o, s, m, unread = Plain(), Slotted(), types.ModuleType("m"), 0
o.x = s.x = m.x = x = 1
"""

# More definitions, what the function returns, and a change.
CHANGES = [
    ("", "x", "x = 2"),
    ("", "x", "x = 1.0"),
    ("x = 0.0", "x", "x = -0.0"),
    ("", "x", "del x"),
    ("", "abs(-1)", "abs = str"),
    ("", "[x for _ in 'a']", "x = 2"),
    ("", "o.x", "o.x = 2"),
    ("", "o.x", "o.__dict__ = {'x': 2}"),
    ("", "s.x", "s.x = 2"),
    ("", "s._Slotted__y", "s._Slotted__y = 2"),
    ("Plain.y = 1", "o.y", "Plain.y = 2"),
    ("Plain.y = 1", "o.y", "o.y = 2"),
    ("Plain.y = 1\nclass Child(Plain): pass", "Child.y", "Child.y = 2"),
    ("class Other: pass", "o", "o.__class__ = Other"),
    ("Plain.y = property(lambda self: x)", "o.y", "x = 2"),
    ("Plain.__getattr__ = lambda self, name: x", "o.y", "x = 2"),
    ("Plain.y = classmethod(lambda cls: x)", "Plain.y()", "x = 2"),
    ("Plain.__add__ = lambda self, other: x", "o + 1", "x = 2"),
    ("o.inner = [{'k': (s,)}]", "o.inner[0]['k'][0].x", "s.x = 2"),
    ("o.inner = o", "o.inner.inner.x", "o.x = 2"),
    ("", "m.x", "m.x = 2"),
    ("def g(module): return module.x", "g(m)", "m.x = 2"),
    ("", "getattr(m, 'x')", "m.x = 2"),
    ("", "getattr(m, 'y', 0)", "m.y = 2"),
    ("m.__getattr__ = lambda name: x", "m.y", "x = 2"),
    ("", "globals()['x']", "x = 2"),
    ("def g():\n from a_module import x\n return x", "g()", "a_module.x = 2"),
    ("t = [1]", "t", "t[0] = 2"),
    ("t = [1]", "t", "t.append(1)"),
    ("t = {'a': 1, 'b': 2}", "t", "t['a'] = t.pop('a')"),
    ("t = {'a': 1}; get = t.get", "get('a')", "t['a'] = 2"),
    ("t = {1}", "t", "t.add(2)"),
    ("t = collections.deque([1])", "t", "t[0] = 2"),
    ("t = collections.defaultdict(int, a=1)", "t", "del t['a']"),
    ("t = collections.ChainMap({'a': 1})", "t['a']", "t['a'] = 2"),
    ("t = bytearray(1)", "t", "t[0] = 2"),
    ("t = np.zeros(4)[::2]", "t", "t[1] = 2"),
    ("t = np.array([o])", "t[0].x", "o.x = 2"),
    ("t = types.SimpleNamespace(x=1)", "t.x", "t.x = 2"),
    ("t = argparse.Namespace(x=1)", "t.x", "t.x = 2"),
    ("t = logging.Logger('a')", "t.level", "t.setLevel(2)"),
    ("", "os.environ.get('A_SETTING')", "os.environ['A_SETTING'] = '2'"),
    ("def g(): return 1", "g()", "def g(): return 2"),
    ("def g(): return 1", "g()", "g.__code__ = (lambda: 2).__code__"),
    ("def g(a=1): return a", "g()", "g.__defaults__ = (2,)"),
    ("def g(*, a=1): return a", "g()", "g.__kwdefaults__['a'] = 2"),
    ("def g(): pass\ng.a = 1", "g.a", "g.a = 2"),
    ("g = (lambda a: lambda: a)(1)", "g()", "g.__closure__[0].cell_contents = 2"),
    ("g = functools.partial(lambda a: a.x, o)", "g()", "o.x = 2"),
    ("g = functools.singledispatch(lambda a: x)", "g(0)", "x = 2"),
    ("g = part(lambda: x)", "g()", "x = 2"),
    ("g = cuda.jit(device=True)(lambda: x)", "g()", "x = 2"),
    ("class P(Part):\n def get(self): return x", "P().get()", "x = 2"),
    ("C = dataclasses.make_dataclass('C', ['a'], frozen=True); c = C([1])", "c.a", "c.a[0] = 2"),
    ("c = dataclasses.make_dataclass('C', ['a'], frozen=True)(1)", "c.a", "vars(c)['a'] = 2"),
]


def defined(more, result):
    scope = {"__name__": "__main__"}
    exec(f"{PRELUDE}\n{more}\ndef f(): return {result}", scope)
    return scope


@pytest.mark.parametrize(("more", "result", "change"), CHANGES)
def test_a_change_is_noticed(more, result, change, monkeypatch):
    monkeypatch.setenv("A_SETTING", "1")
    monkeypatch.setitem(sys.modules, "a_module", module := ModuleType("a_module"))
    scope, module.x = defined(more, result), 1
    scope["a_module"] = module
    before = Reach(scope["f"])
    assert before.is_current()
    assert Reach(scope["f"]).digest == before.digest
    exec(change, scope)
    assert not before.is_current()
    assert Reach(scope["f"]).digest != before.digest


def test_what_it_does_not_read_makes_no_difference():
    one, other = (defined("", "x + m.x + math.pi") for _ in range(2))
    reach = Reach(one["f"])
    exec("unread = m.unread = o.x = 5", one)
    assert reach.is_current()
    assert reach.portable
    assert reach.digest == Reach(other["f"]).digest == Reach(one["f"]).digest


@pytest.mark.parametrize(
    ("more", "result"),
    [
        ("", "time.time()"),
        ("", "os.getenv('X')"),
        ("", "np.random.rand()"),
        ("", "np.load('table.npy')"),
        ("", "open('size').read()"),
        ("from random import random", "random()"),
        ("t = np.random.default_rng(0)", "t.random()"),
        ("t = object()", "t"),
        ("t = iter([1])", "next(t)"),
        ("g = functools.cache(lambda: x)", "g()"),
    ],
)
def test_what_may_differ_in_another_process_is_not_portable(more, result):
    assert not Reach(defined(more, result)["f"]).portable


def test_the_frozen_copy_keeps_its_values():
    scope = defined("t, u = np.ones(1), {'k': [1]}", "x, m.x, t[0], u['k'][0]")
    (frozen,) = Reach(scope["f"]).frozen
    exec("x = m.x = t[0] = u['k'][0] = 2", scope)
    assert (frozen(), scope["f"]()) == ((1, 1, 1, 1), (2, 2, 2, 2))


def test_an_installed_package_is_named_and_not_entered():
    scope = defined("import pytest", "pytest.approx(1), pytest.main")
    reach = Reach(scope["f"])
    assert reach.functions == [scope["f"]]
    assert not reach.portable


def test_a_caller_covers_what_it_calls():
    scope = defined("Plain.y = 1\ndef g(): return x + Plain.y", "g() + o.x")
    caller, callee = Reach(scope["f"]), Reach(scope["g"])
    assert caller.covers(callee)
    assert not callee.covers(caller)
    scope["x"] = 2
    assert not Reach(scope["f"]).covers(callee)


def test_a_long_chain_does_not_overflow_the_stack():
    scope = defined("t = end = [1]\nfor _ in range(3000): t = [t]", "t")
    reach = Reach(scope["f"])
    scope["end"][0] = 2
    assert not reach.is_current()


def test_an_activations_key_does_not_depend_on_what_is_imported(monkeypatch):
    activation = UserFunction.of(lambda x: x.real)
    before = Reach(activation).digest
    monkeypatch.setitem(sys.modules, "another", another := ModuleType("another"))
    another.__file__, another.real = "another.py", defined("", "time.time()")["f"]
    assert Reach(activation).digest == before


def test_sys_modules_leads_only_to_the_readers_own(monkeypatch):
    modules = {name: ModuleType(name) for name in ("own", "installed")}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
        module.__file__, module.slope = f"{'site-packages/' * (name != 'own')}{name}.py", 1
    reach = Reach(defined("import sys", "sys.modules['own'].slope")["f"])
    modules["installed"].slope = 2
    assert reach.is_current()
    modules["own"].slope = 2
    assert not reach.is_current()


def test_activations_are_equal_when_their_values_are():
    made = [UserFunction.of(lambda x: slope * x) for slope in (0.25, 0.5, 0.25)]  # noqa: B023
    assert made[0] == made[2] != made[1]
    assert [x.function(4) for x in made] == [1, 2, 1]

"""One walk over all that a function reads from outside itself.

Compiling freezes globals, closure variables and attributes into the machine code, and so does
repeating a call's launches. Either may be reused only while all that it read is as it was.
"""

import builtins
import contextlib
import hashlib
import inspect
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from types import CellType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from matmul_book.ptx import origins
from matmul_book.ptx.bytecode import Names, code_digest, names_read
from matmul_book.ptx.origins import OURS, is_library, is_readers, module_of, package_of

_REFLECTION = {"getattr", "hasattr", "vars", "attrgetter", "__dict__"}  # they can read any name

_PLAIN = {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
_SHOWN_WHOLE = (np.generic, np.dtype, np.ufunc, slice, int, float, str, bytes)  # by their repr
_DESCRIPTIVE = "numba", "llvmlite", "typing", "dataclasses", "collections", "builtins"  # likewise
_CONTAINERS = dict, list, tuple, set, frozenset, deque, bytearray, array, MappingProxyType
# Classes of the standard library whose objects are all in their __dict__, as the reader's are.
_OPEN = "SimpleNamespace", "Namespace", "ChainMap", "UserDict", "UserList", "_Environ"
_WRAPPERS = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
}
_BOOKKEEPING = (  # in a class
    "__dict__ __weakref__ __doc__ __module__ __annotations__ __slotnames__ __firstlineno__ "
    "__static_attributes__ __match_args__ __dataclass_fields__ __dataclass_params__ _abc_impl"
)
_MISSING: Any = object()
_CODE, _DEFAULTS, _KEYWORDS = map(attrgetter, ("__code__", "__defaults__", "__kwdefaults__"))
_members_of = lru_cache(maxsize=1024)(vars)  # one view of a class, so that walks watch alike


class Jitted:
    """A kernel or a device function, with a copy in the place of its Python function."""

    def __init__(self, original: Any, py_func: FunctionType) -> None:
        self.original, self.py_func = original, py_func

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class Reach:
    """All that can be reached from `roots` at this moment, short of the insides of libraries.

    Attributes:
        digest: Equal for the same code with the same values.
        portable: Whether the digest means the same in another process. It does not if the code
            can read a file, say, or holds an object that is known only by its address.
        frozen: A copy of each root, which later changes do not reach. That goes for the device
            functions, modules, tuples, lists, dicts and arrays that it reads, but not for parts,
            classes and other objects.
        values: Each object that the reader's functions read, with the name that it goes by.
        arrays: The arrays of PyTorch, CuPy or Numba that it holds. Their contents are not watched.
        functions: Each function whose code is in the digest.
    """

    def __init__(self, *roots: Any) -> None:
        walk = _Walk()
        self.frozen = walk.run(roots)
        self.digest = hashlib.sha256(repr(walk.facts).encode()).hexdigest()
        self.portable, self.values, self.functions = walk.portable, walk.values, walk.functions
        self.arrays, self._readers, self._ours = walk.arrays, walk.readers, walk.ours

    def is_current(self) -> bool:
        """Whether all that the reader's code reads is unchanged. Every warm call asks."""
        return self._readers.hold()

    def is_unpatched(self) -> bool:
        """The same for the package's own code, which reads far more names."""
        return self._ours.hold()

    def covers(self, other: "Reach") -> bool:
        """Whether, from now on, `other` is current whenever this is."""
        watched = other._readers.added <= self._readers.added
        return watched and other.is_current() and self.is_current()


class _Watches:
    """Getters, their arguments and what they gave."""

    def __init__(self) -> None:
        self._by_identity: list[tuple[Callable[[Any], Any], Any, Any]] = []
        self._by_value: list[tuple[Callable[[Any], Any], Any, Any]] = []
        self.added: set[tuple[Any, int]] = set()

    def add(self, getter: Callable[[Any], Any], argument: Any, by_value: bool = False) -> Any:
        found = getter(argument)
        if (key := (getter, id(argument))) not in self.added:
            self.added.add(key)
            (self._by_value if by_value else self._by_identity).append((getter, argument, found))
        return found

    def hold(self) -> bool:
        try:
            for getter, argument, found in self._by_value:  # first, as these have the dicts' keys
                if (now := getter(argument)) is not found and now != found:
                    return False
            for getter, argument, found in self._by_identity:
                if getter(argument) is not found:
                    return False
        except Exception:  # what was there has gone
            return False
        return True


class _Via(NamedTuple):
    """How the walk came to a value."""

    name: str
    watches: _Watches
    names: Names | None = None  # of the code that reads it
    hashed: bool = False  # the SOURCES made it, so their digest stands for it
    in_class: bool = False  # it is no value that a function reads by name


class _Walk:
    """Visiting a value notes facts about it, watches its contents, and returns its frozen copy.

    What may hold itself is looked into later, so a copy can be returned while it is still empty.
    """

    def __init__(self) -> None:
        self.facts: list[Any] = []
        self.values: list[tuple[str, Any]] = []
        self.arrays: list[Any] = []
        self.functions: list[FunctionType] = []
        self.readers, self.ours, self.portable = _Watches(), _Watches(), True
        self._seen: dict[int, tuple[int, Any, Any]] = {}  # by id: a number, the value, its copy
        self._dotted: set[tuple[int, int, str]] = set()
        self._later: deque[Callable[[], Any]] = deque()
        # Of a module or a library's object, we read each attribute that the reader's code names.
        self._attributes: set[str] = set()
        self._partly_read: list[tuple[Any, _Via, set[str], dict[str, Any]]] = []

    def run(self, roots: tuple[Any, ...]) -> tuple[Any, ...]:
        via = _Via("", self.readers)
        frozen = tuple(self.visit(root, via, copied=True) for root in roots)
        while self._later:
            while self._later:
                self._later.popleft()()
            for entry in self._partly_read:
                self._named_attributes(*entry)
        return frozen

    def visit(self, x: Any, via: _Via, copied: bool = False) -> Any:
        kind = type(x)
        if kind in _PLAIN or x is _MISSING:
            self.facts.append("missing" if x is _MISSING else repr(x))  # which tells -0.0 from 0.0
            return x
        if kind is tuple:
            self.facts.append(("tuple", len(x)))
            return tuple([self.visit(item, via) for item in x])
        if via.watches is self.readers and not via.in_class:
            self.values.append((via.name, x))
        if isinstance(x, ModuleType) and (is_library(x) or origins.is_in_sources(x)):
            return self._library_module(x, via)
        if id(x) in self._seen:
            number, _, copy = self._seen[id(x)]
            self.facts.append(("again", number))
            return copy
        copy = self._first_visit(x, via, copied)
        # Whether equal settings are one object depends on what the process has cached.
        if not (is_frozen(kind) and package_of(kind) == OURS) and not isinstance(x, np.generic):
            self._seen[id(x)] = len(self._seen), x, copy
        return copy

    def _first_visit(self, x: Any, via: _Via, copied: bool) -> Any:
        kind = type(x)
        self.facts.append((kind.__name__,))
        if kind is FunctionType:
            return self._function(x, via, copied)
        if isinstance(x, type):
            self._later.append(partial(self._class, x, via))
        elif isinstance(x, ModuleType):
            self.facts.append(x.__name__)
            copy = ModuleType(x.__name__)
            self._later.append(lambda: self._partly_read.append((x, via, set(), vars(copy))))
            return copy
        elif "py_func" in _dict_of(x) and package_of(x.py_func) != "numba":
            declared = () if getattr(x, "_can_compile", True) else x.nopython_signatures
            self.facts.append((sorted(x.targetoptions.items()), list(map(str, declared))))
            return Jitted(x, self._function(x.py_func, via, copied=True, jitted=True))
        elif isinstance(x, np.ndarray | np.void):
            return self._array(x, via)
        elif kind in (list, dict):
            items: Any = kind()
            self._later.append(partial(self._items, x, via, items))
            return items
        elif isinstance(x, tuple) and hasattr(x, "_fields"):
            self.visit(kind, via._replace(in_class=True))
            return tuple.__new__(kind, self.visit(tuple(x), via))
        else:
            self._later.append(partial(self._object, x, via))
        return x

    def _read(self, getter: Callable[[Any], Any], key: Any, name: str, via: _Via) -> Any:
        self.facts.append(name)
        return self.visit(via.watches.add(getter, key), via._replace(name=name))

    def _inside(self, owner: Any, via: _Via) -> _Via:
        """The way to what a function or a class holds."""
        if is_library(owner):
            return via
        if package_of(owner) != OURS:
            return via._replace(watches=self.readers, hashed=False)
        return via._replace(watches=self.ours, hashed=origins.is_in_sources(owner))

    def _outside(self, x: Any, name: str, via: _Via) -> None:
        """Name something of a library's."""
        self.facts.append(path := f"{module_of(x)}.{name}")
        self.portable &= via.hashed or origins.is_repeatable(path)

    def _library_module(self, module: ModuleType, via: _Via) -> ModuleType:
        """Of a library or of ours. It has too many names to read any but those after its dot."""
        # Importing a module of ours does no harm. What is taken from it is judged in its turn.
        self._outside(module, "", via._replace(hashed=via.hashed or package_of(module) == OURS))
        if via.names and (key := (id(module), id(via.names), via.name)) not in self._dotted:
            self._dotted.add(key)
            for name in sorted(via.names.after.get(via.name, ())):
                hasattr(module, name)  # which imports a lazy one
                self._read(vars(module).get, name, name, via)
        return module

    def _function(self, x: FunctionType, via: _Via, copied: bool, jitted: bool = False) -> Any:
        copy = x
        if copied:
            cells = tuple(CellType() for _ in x.__closure__ or ())
            scope = {"__name__": module_of(x), "__builtins__": builtins}
            copy = FunctionType(x.__code__, scope, x.__name__, None, cells)
            copy.__qualname__, copy.__module__ = x.__qualname__, x.__module__
        self._later.append(partial(self._function_body, x, via, copy, jitted))
        return copy

    def _function_body(self, x: FunctionType, via: _Via, copy: FunctionType, jitted: bool) -> None:
        code, inside = x.__code__, self._inside(x, via)
        if is_library(x) and not jitted:
            self._outside(x, code.co_qualname, via)
            if "<locals>" not in code.co_qualname:  # else a decorator made it, round other code
                return
            scope = {}
        else:
            self.functions.append(x)
            self.facts.append((module_of(x), x.__name__, code_digest(code)))
            inside = inside._replace(names=names_read(code))
            scope = self._globals(x, inside)
        inside = inside._replace(hashed=inside.hashed and "<locals>" not in code.co_qualname)
        if inside.watches is self.ours:  # a patch replaces a function of ours whole
            inside = inside._replace(watches=_Watches())
        inside.watches.add(_CODE, x)
        cells = zip(code.co_freevars, x.__closure__ or (), strict=True)
        held = [self._read(_held_by, cell, name, inside) for name, cell in cells]
        name = "a default argument"
        defaults = self._read(_DEFAULTS, x, name, inside) if code.co_argcount else None
        keywords = self._read(_KEYWORDS, x, name, inside) if code.co_kwonlyargcount else None
        self._members(vars(x), inside)
        if copy is not x:
            copy.__globals__.update(scope)
            copy.__defaults__, copy.__kwdefaults__ = defaults, keywords
            for cell, value in zip(copy.__closure__ or (), held, strict=True):
                if value is not _MISSING:
                    cell.cell_contents = value

    def _globals(self, function: FunctionType, via: _Via) -> dict[str, Any]:
        scope, names, found = function.__globals__, names_read(function.__code__), {}
        variables = names.variables
        if via.watches is self.readers:
            self._attributes |= names.attributes | (variables & _REFLECTION)
            if variables & {"globals", "eval", "exec"}:
                via.watches.add(len, scope, by_value=True)
                variables = variables | {name for name in scope if not name.startswith("__")}
            for name in sorted(names.imports):  # an import inside the function
                self.portable = False
                for path in name, name.partition(".")[0], f"{scope.get('__package__')}.{name}":
                    self._read(sys.modules.get, path.rstrip("."), name, via)
        for name in sorted(variables):
            value = self._read(scope.get, name, name, via)  # a builtin too, as it may be shadowed
            if name in scope:
                found[name] = value
            elif not via.hashed:
                self.visit(vars(builtins).get(name), via._replace(name=name))
        return found

    def _class(self, cls: type, via: _Via) -> None:
        if is_library(cls):
            return self._outside(cls, cls.__qualname__, via)
        self.facts.append((cls.__module__, cls.__qualname__))
        members, via = _members_of(cls), self._inside(cls, via)._replace(in_class=True)
        self._members(members, via, {x for x in members if _is_boilerplate(cls, x)})
        self.visit((type(cls), *cls.__bases__), via)

    def _members(
        self, members: Mapping[str, Any], via: _Via, skipped: Set[str] = frozenset()
    ) -> None:
        if not via.hashed:
            via.watches.add(len, members, by_value=True)
        for name in [name for name in members if name not in skipped]:
            self._read(members.__getitem__, name, name, via)
        self.facts.append("end")

    def _array(self, x: Any, via: _Via) -> Any:
        via.watches.add(_contents, x, by_value=True)
        dtype, shape, data = _contents(copy := x.copy(order="K"))
        self.facts.append((repr(dtype), shape, copy.flags.fnc, hashlib.sha256(data).hexdigest()))
        if dtype.hasobject:
            self.portable = False
            self.visit(tuple(x.flat), via)
        return copy

    def _items(self, x: Any, via: _Via, copy: Any = None) -> None:
        if x is sys.modules:  # it leads to every library's insides, and differs between programs
            x = {} if via.hashed else origins.readers_modules()
        self.facts.append(("items", len(x)))
        if isinstance(x, Set):
            self.visit(tuple(sorted(via.watches.add(frozenset, x, by_value=True), key=repr)), via)
            return
        if isinstance(x, Mapping):
            keys = via.watches.add(tuple, x, by_value=True)
        else:
            keys = range(via.watches.add(len, x, by_value=True))
        items = [(self.visit(key, via), self._fetch(x.__getitem__, key, via)) for key in keys]
        if isinstance(copy, dict):
            copy.update(items)
        elif copy is not None:
            copy += [item for _, item in items]

    def _fetch(self, getter: Callable[[Any], Any], key: Any, via: _Via) -> Any:
        """Read from a getter that may make its answer afresh each time, as `os.environ` does."""
        found = getter(key)
        if getter(key) is found:
            return self.visit(via.watches.add(getter, key), via)
        if isinstance(found, (tuple, *_SHOWN_WHOLE)):
            self.facts.append(repr(via.watches.add(getter, key, by_value=True)))
        self.portable = False
        return found

    def _object(self, x: Any, via: _Via) -> None:
        kind = type(x)
        library = is_library(kind) and kind.__name__ not in _OPEN
        wrapped = [name for base in kind.__mro__ for name in _WRAPPERS.get(base, ())]
        self.visit(kind, via._replace(in_class=True))
        if isinstance(x, _CONTAINERS):
            if not (via.hashed and kind is deque):  # ours holds what the process has registered
                self._items(x, via)
        elif isinstance(x, _SHOWN_WHOLE):
            self.facts.append((repr(x), x.tobytes() if isinstance(x, np.generic) else None))
        elif wrapped:
            self.visit(tuple(getattr(x, name) for name in wrapped), via)
        elif library:
            self._library_object(x, via)
        if not library:
            self._state(x, via)

    def _state(self, x: Any, via: _Via) -> None:
        kind, members = type(x), _dict_of(x)
        if is_frozen(kind):
            for name in [name for name in members if not _is_cached_by_us(kind, name)]:
                if package_of(kind) != OURS:  # ours are hundreds, and never change
                    via.watches.add(members.get, name)
                self.visit((name, members[name]), via._replace(name=name))
        else:
            via.watches.add(type, x)
            self._members(via.watches.add(vars, x) if hasattr(x, "__dict__") else {}, via)
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if inspect.ismemberdescriptor(slot):
                    self._read(partial(_attribute, name), x, name, via)

    def _library_object(self, x: Any, via: _Via) -> None:
        kind = type(x)
        if inspect.isbuiltin(x):
            self._outside(x if x.__module__ else kind, x.__qualname__, via)
            self.visit(None if inspect.ismodule(x.__self__) else x.__self__, via)
        elif "__wrapped__" in _dict_of(x):
            self.visit(x.__wrapped__, via)
            if is_readers(x.__wrapped__) and package_of(kind) != OURS:
                self.portable = False  # a cache, say, which may answer from values since changed
        elif via.hashed or kind is inspect.Signature:  # a part's, whose function is visited too
            pass
        elif hasattr(kind, "__cuda_array_interface__"):
            self.arrays.append(x)
            self._by_address(x, via)
        elif package_of(kind).lstrip("_") in _DESCRIPTIVE and " at 0x" not in repr(x):
            self.facts.append(repr(x))  # a type of Numba's, say
        else:
            self._by_address(x, via)

    def _by_address(self, x: Any, via: _Via) -> None:
        self.portable = False
        self.facts.append(id(x))
        self._partly_read.append((x, via, set(), {}))

    def _named_attributes(self, x: Any, via: _Via, done: set[str], copy: dict[str, Any]) -> None:
        names: Iterable[str] = self._attributes
        if isinstance(x, ModuleType) and self._attributes & _REFLECTION:
            if not done:
                via.watches.add(len, vars(x), by_value=True)
            names = {*names, *(name for name in vars(x) if not name.startswith("__"))}
        for name in sorted({*names} - done):
            done.add(name)
            with contextlib.suppress(Exception):  # it has no such attribute
                getter = partial(getattr, x)
                getter(name)
                self.facts.append((self._seen[id(x)][0], name))
                copy[name] = self._fetch(getter, name, via._replace(name=name))


def _dict_of(x: object) -> dict[str, Any]:
    try:
        return vars(x)
    except TypeError:  # it has none to show, as a TypeVar from Python 3.12 on
        return {}


def is_frozen(cls: type) -> bool:
    """Whether this is a frozen dataclass."""
    return bool(getattr(vars(cls).get("__dataclass_params__"), "frozen", False))


def _is_boilerplate(cls: type, name: str) -> bool:
    """Whether this member is Python's bookkeeping, or follows from the names of the fields."""
    method = cls.__new__ if name == "__new__" else vars(cls)[name]
    if name == "__init__" or not isinstance(method, FunctionType):
        return name in _BOOKKEEPING.split()
    code = getattr(inspect.unwrap(method), "__code__", method.__code__)
    return "__create_fn__" in code.co_qualname or module_of(method).startswith("namedtuple_")


def _is_cached_by_us(cls: type, name: str) -> bool:
    """It follows from the fields, and is there or not as the process has happened to ask."""
    member = getattr(cls, name, None)
    return isinstance(member, cached_property) and package_of(member.func) == OURS


def _held_by(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return _MISSING


def _attribute(name: str, owner: Any) -> Any:
    return getattr(owner, name, _MISSING)


def _contents(x: Any) -> tuple[np.dtype[Any], tuple[int, ...], bytes]:
    return x.dtype, x.shape, np.asarray(x).tobytes()

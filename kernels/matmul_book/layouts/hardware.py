"""The sizes and limits of NVIDIA GPUs that kernels depend on."""

import re
from dataclasses import dataclass, field

WARP = 32
WARPGROUP = 128
MAX_BLOCK_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
REGISTERS_PER_SM = 65536
H100_MULTIPROCESSORS = 132
STATIC_SHARED_BYTES = 48 * 1024  # the most that a kernel may declare with a fixed size
SECTOR_BYTES = 32  # the least that global memory moves
LINE_BYTES = 128  # a cache line, and a line of the widest swizzle
WORKING_REGISTERS = 32  # that a wgmma consumer needs for addresses and counters

# Shared memory that one block may ask for, in KiB (CUDA Programming Guide, compute capabilities).
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
_SHARED_KIB |= {100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
_SHARED_KIB_ANYWHERE = 48

# Instructions that later chips may lack, and the chips that have them (PTX ISA, target notes).
_FEATURES = {
    "wgmma": (90,),
    "tcgen05": (100, 103, 110),
    "setmaxnreg": (90, 100, 103, 110, 120, 121),
}
_FAMILIES = {75: "Turing", 80: "Ampere", 86: "Ampere", 87: "Ampere", 89: "Ada", 90: "Hopper"}
_FAMILIES |= dict.fromkeys((100, 103, 110, 120, 121), "Blackwell")

NEVER_RUN = "assembled and simulated, never run"  # said of all that uses tcgen05


@dataclass(frozen=True)
class Architecture:
    """A compilation target. The `a` of sm_90a unlocks the chip's `features`.

    With `assembled_for`, the PTX is this architecture's, and the machine code that later one's.
    As what an instruction needs, it may stand for `only` one of its features.
    """

    capability: int
    specific: bool = False
    assembled_for: "Architecture | None" = None
    only: str | None = None
    cut_down: bool = field(default=False, compare=False, repr=False)  # it has little float64

    @classmethod
    def of_card(cls, capability: int, card: str = "") -> "Architecture":
        """The target that unlocks all that a card has."""
        specific = any(capability in chips for chips in _FEATURES.values())
        return cls(capability, specific, cut_down=bool(re.search(r"\bH(20|800)\b", card)))

    @classmethod
    def named(cls, name: str) -> "Architecture":
        if not isinstance(name, str):
            raise TypeError(f"arch must be a string such as 'sm_90a', not {type(name).__name__}")
        known = [cls(c, a) for c in _SHARED_KIB for a in (False, True) if c >= 90 or not a]
        for architecture in known:
            if str(architecture) == name:
                return architecture
        raise ValueError(f"unknown arch {name!r}; choose from {', '.join(map(str, known))}")

    def __str__(self) -> str:
        return f"sm_{self.capability}{'a' if self.specific else ''}"

    @property
    def shared_bytes(self) -> int:
        """An unlisted card is taken to have the least of those with the same instructions."""
        least = min(kib for c, kib in _SHARED_KIB.items() if c >= 80)
        unlisted = least if self.capability > 80 else _SHARED_KIB_ANYWHERE
        return 1024 * _SHARED_KIB.get(self.capability, unlisted)

    @property
    def family(self) -> str | None:
        """NVIDIA's name for the generation. Not every Blackwell has tcgen05."""
        return _FAMILIES.get(self.capability)

    @property
    def features(self) -> set[str]:
        found = {x for x, chips in _FEATURES.items() if self.specific and self.capability in chips}
        return found & {self.only} if self.only else found

    @property
    def has_wgmma(self) -> bool:
        return "wgmma" in self.features

    @property
    def has_tcgen05(self) -> bool:
        return "tcgen05" in self.features

    @property
    def has_fast_float64(self) -> bool:
        """Whether its tensor cores multiply float64 as fast as its threads do float32."""
        return self.has_wgmma and not self.cut_down

    @property
    def product(self) -> str:
        """The instruction that makes the most of its tensor cores."""
        return "wgmma" if self.has_wgmma else "tcgen05" if self.has_tcgen05 else "mma.sync"

    @property
    def who_has_it(self) -> str:
        """The end of a sentence about an instruction that needs this: "..., which ..."."""
        if not self.specific:
            return f"arrived with {self}"
        *rest, last = (str(x) for x in CARDS if x.includes(self))
        return f"only {', '.join(rest)} and {last} have" if rest else f"only {last} has"

    def too_much_shared(self, nbytes: int) -> str:
        return (
            f"the kernel needs {nbytes:,} bytes of shared memory, "
            f"and a block on {self} has {self.shared_bytes:,}"
        )

    def includes(self, needed: "Architecture") -> bool:
        """Whether code written for `needed` runs here."""
        if self.capability < needed.capability:
            return False
        return not needed.specific or self.features >= needed.features


ANY_GPU = Architecture(50)
SM_75 = Architecture(75)
SM_80 = Architecture(80)
SM_89 = Architecture(89)
SM_90 = Architecture(90)
HOPPER = Architecture(90, specific=True)
BLACKWELL = Architecture(100, specific=True)  # the kind for data centres, which has tcgen05
SETMAXNREG = Architecture(90, specific=True, only="setmaxnreg")
CARDS = tuple(map(Architecture.of_card, _SHARED_KIB))  # a target for each supported chip


def registers_at_launch(threads: int) -> int:
    """Each thread's share of the register file when one block has a multiprocessor to itself."""
    return min(256, REGISTERS_PER_SM // threads // 8 * 8)


def registers_for_consumers(consumers: int, producer_registers: int) -> int:
    """A thread's registers, when `consumers` warpgroups share all that one producer leaves."""
    pool = registers_at_launch(WARPGROUP * (consumers + 1)) * (consumers + 1) - producer_registers
    return min(256, pool // consumers // 8 * 8)

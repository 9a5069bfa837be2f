"""The list of versions: each one's kernel, parameters and needs."""

from dataclasses import asdict, dataclass, fields, replace
from types import ModuleType
from typing import Any

from matmul_book.ladder import (
    a1_online_softmax,
    a2_overlap,
    b1_tensor_memory,
    b2_pipelining,
    b3_rasterization,
    b4_tma_epilogue,
    b5_persistent_blocks,
    p1_tensor_cores,
    p2_pipelining,
    p3_raster_epilogue,
    v0_plain,
    v0_registers,
    v0_tiled,
    v1_tensor_cores,
    v2_pipelining,
    v3_rasterization,
    v4_tma_epilogue,
    v5_persistent_blocks,
    v6_clusters,
)
from matmul_book.layouts.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from matmul_book.layouts.hardware import (
    ANY_GPU,
    BLACKWELL,
    HOPPER,
    NEVER_RUN,
    SM_75,
    SM_80,
    SM_90,
    Architecture,
)
from matmul_book.layouts.strides import Strided
from matmul_book.parts import (
    AttentionTiling,
    ClusterTiling,
    CopyRingTiling,
    GroupedCopyTiling,
    GroupedTiling,
    Launch,
    Patches,
    PersistentAttentionTiling,
    PersistentTiling,
    RingTiling,
    Scale,
    Square,
    StagedTiling,
    Tiling,
    TmemGroupedTiling,
    TmemPersistentTiling,
    TmemRingTiling,
    TmemStagedTiling,
    TmemTiling,
    WarpTiling,
)


@dataclass(frozen=True, repr=False)
class Version:
    """A rung of the ladder, with its parameters. `mb.configure` returns one."""

    name: str
    idea: str
    module: ModuleType
    cfg: Square | Tiling | WarpTiling
    needs: Architecture = HOPPER

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in asdict(self.cfg).items())
        untried = f"; {NEVER_RUN}" if self.never_run else ""
        return f"<{self.name}{self._edited}: {settings}{untried}>"

    @property
    def label(self) -> str:
        """The name, and whatever differs from the book's version of that name."""
        usual = asdict(_NAMED[self.name].cfg)
        changes = (f" {k}={v}" for k, v in asdict(self.cfg).items() if v != usual.get(k))
        return f"{self.name}{self._edited}{''.join(changes)}"

    @property
    def is_changed(self) -> bool:
        """Whether it is anything but the book's version of its name."""
        return self != _NAMED.get(self.name)

    @property
    def _edited(self) -> str:
        return "" if self.module is _NAMED[self.name].module else " edited"

    @property
    def kernel(self) -> Any:
        """The `@cuda.jit` function."""
        return self.module.kernel

    @property
    def uses_tma(self) -> bool:
        return self.needs.includes(SM_90)

    @property
    def never_run(self) -> bool:
        """No card has run it, so it goes to one only when it is asked for by name."""
        return self.needs.has_tcgen05

    @property
    def uses_tensor_cores(self) -> bool:
        return self.needs != ANY_GPU

    def needs_for(self, dtype: DType) -> Architecture:
        """The first tensor cores to take bfloat16 are sm_80's."""
        return SM_80 if self.needs == SM_75 and dtype == BFLOAT16 else self.needs

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return (FLOAT16, BFLOAT16) if self.uses_tensor_cores else (FLOAT16, BFLOAT16, FLOAT32)

    def on(self, arch: Architecture, multiprocessors: int) -> "Version":
        """This version, with whatever parameters follow the card filled in."""
        cfg = self.cfg.on(arch, multiprocessors)
        return self if cfg is self.cfg else replace(self, cfg=cfg)

    def launch(self, a: Strided, b: Strided, c: Strided) -> Launch:
        """The launch that sets `c` to `a @ b`. Unlike `mb.matmul`, it repacks nothing."""
        launch: Launch = self.module.launch(a, b, c, self.cfg)
        return launch


@dataclass(frozen=True, repr=False)
class AttentionVersion(Version):
    """A rung that `mb.attention` takes, and `mb.matmul` does not."""

    cfg: Any

    def verified(self, depth: int, scale: float) -> AttentionTiling:
        """The parameters for this depth. It raises ValueError if the kernel cannot take the two."""
        fitted: AttentionTiling = self.cfg.fitted(depth)
        Scale(scale)
        return fitted

    def launch(  # type: ignore[override]
        self,
        q: Strided,
        k: Strided,
        v: Strided,
        out: Strided,
        causal: bool = False,
        scale: float | None = None,
    ) -> Launch:
        """Unlike `mb.attention`, it repacks nothing, and all four need the same heads."""
        depth = q.shape[-1]
        scale = depth**-0.5 if scale is None else scale
        launch: Launch = self.module.launch(q, k, v, out, causal, scale, self.cfg.fitted(depth))
        return launch


VERSIONS = {
    version.name: version
    for version in (
        Version("v0", "one thread an element", v0_plain, Square(), ANY_GPU),
        Version("v0_tiled", "shared-memory tiles", v0_tiled, Square(), ANY_GPU),
        Version("v0_registers", "register tiles", v0_registers, Patches(), ANY_GPU),
        Version("v1", "tensor cores", v1_tensor_cores, Tiling(tile_k=128)),
        Version("v2", "pipelining", v2_pipelining, RingTiling()),
        Version("v3", "rasterization", v3_rasterization, GroupedTiling()),
        Version("v4", "TMA epilogue", v4_tma_epilogue, StagedTiling()),
        Version("v5", "persistent blocks", v5_persistent_blocks, PersistentTiling()),
        Version("v6", "clusters", v6_clusters, ClusterTiling()),
        Version("p1", "tensor cores", p1_tensor_cores, WarpTiling(), SM_75),
        Version("p2", "pipelining", p2_pipelining, CopyRingTiling(), SM_75),
        Version("p3", "raster and epilogue", p3_raster_epilogue, GroupedCopyTiling(), SM_75),
        Version("b1", "tensor memory", b1_tensor_memory, TmemTiling(tile_k=128), BLACKWELL),
        Version("b2", "pipelining", b2_pipelining, TmemRingTiling(), BLACKWELL),
        Version("b3", "rasterization", b3_rasterization, TmemGroupedTiling(), BLACKWELL),
        Version("b4", "TMA epilogue", b4_tma_epilogue, TmemStagedTiling(), BLACKWELL),
        Version("b5", "persistent blocks", b5_persistent_blocks, TmemPersistentTiling(), BLACKWELL),
    )
}
ATTENTION_VERSIONS = {
    "a1": AttentionVersion("a1", "online softmax", a1_online_softmax, AttentionTiling()),
    "a2": AttentionVersion("a2", "overlap", a2_overlap, PersistentAttentionTiling()),
}
_NAMED = VERSIONS | ATTENTION_VERSIONS


def configure(version: str | Version, **parameters: Any) -> Version:
    """A version with other parameters, to pass wherever a version's name can go.

    V0 takes `tile`, and `v0_registers` adds `patch`.
    V1 takes `tile_m`, `tile_n` and `tile_k`; V2 adds `stages`; V3 and V4 add
    `group`; V5 adds `blocks`, and V6 `cluster`. P1 takes V1's, `warp_m` and `warp_n`; P2 adds
    `stages`, and P3 `group`. B1 to B5 take V1's to V5's, and B5 `accumulators` too.
    A1 takes `tile_m`, `tile_n` and `stages`, and A2 adds `blocks`.
    A choice that the hardware cannot run raises ValueError.
    """
    if isinstance(version, str):
        if version not in _NAMED:
            raise ValueError(f"unknown version {version!r}; choose from {', '.join(VERSIONS)}")
        version = _NAMED[version]
    elif not isinstance(version, Version):
        raise TypeError(f"version must be a name such as 'v4', not {version!r}")
    if not parameters:
        return version
    known = [field.name for field in fields(version.cfg) if field.name != "depth"]
    for name in parameters:
        if name not in known:
            raise TypeError(f"{version.name} has no parameter {name!r}; it has {', '.join(known)}")
    return replace(version, cfg=replace(version.cfg, **parameters))

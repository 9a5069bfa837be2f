"""Each mistake with tensor memory, as a small edit to a real rung."""

import re

import numpy as np
import pytest

import matmul_book as mb
from support import assert_same, exact, operands, small

ALLOCATE = "tcgen05_alloc(slot, layout.columns)"
BY_HAND = "commit_products(pipe.empty[stage])", "pipe.empty[stage].arrive()"
FREE = "    cuda.syncthreads()  # every warp has read its rows\n    t_acc.free()"
INSTRUCTION = "plan.instruction.encode()"

# name: (version, old text, new text, what the error must say). `~` stands for anything.
MISTAKES = {
    "read before the product's barrier": (
        *("b2", "done.wait(0)", "pipe.wait(0)"),
        "t_acc[:, 0:16] is read~product~commit it to a barrier",
    ),
    "done said by the thread": (
        *("b2", "commit_products(done)", "done.arrive()"),
        "Race~t_acc[:, 0:16] is read while a product may still be writing it",
    ),
    "no commit": (
        *("b2", "        commit_products(done)\n", ""),
        "Deadlock~wait at syncthreads~wait for done~Fix: nobody is left to arrive",
    ),
    "no fence before a load": (
        *("b1", "tcgen05_fence_after()  # the load", "pass  #"),
        "Race~no fence keeps the read of t_acc~tcgen05_fence_after()",
    ),
    "no fence before a product": (
        *("b2", "tcgen05_fence_after()  # the product", "pass  #"),
        "Race~no fence keeps the read of s_a[0]~tcgen05_fence_after()",
    ),
    "no fence after a load": (
        *("b5", "tcgen05_fence_before()  # and", "pass  #"),
        "Race~a product overwrites t_acc~tcgen05_fence_before()",
    ),
    "no wait for a load": (
        *("b5", "        tcgen05_wait_ld()\n", ""),
        "Race~a product overwrites t_acc~tcgen05_wait_ld()",
    ),
    "another warp's lanes": (
        *("b1", "first_lane(thread_in_warpgroup())", "0"),
        "BadAccess~reads lanes 0 to 31 of tensor memory, and its own are",
    ),
    "product over columns not yet read": (
        *("b5", "tmem_mma(t_acc[which]", "tmem_mma(t_acc[0]"),
        "Race~a product overwrites t_acc[:, 0:16]~must say that it has finished",
    ),
    "accumulator released before it is read": (
        "b5",
        "start_stores(g_c, row, col, t_acc[which], s_c)\n            sums.release(nth)",
        "sums.release(nth)\n            start_stores(g_c, row, col, t_acc[which], s_c)",
        "Race~a product overwrites t_acc",
    ),
    "stage reused too soon": (
        *("b2", *BY_HAND),
        "Race~tcgen05.mma~tma_load~An ordinary arrival does not wait for the tensor cores",
    ),
    "adding to garbage": (
        *("b1", "accumulate=step > 0", "accumulate=True"),
        "BadAccess~a product adds to t_acc[:, 0:16], but nothing has written it yet",
    ),
    "two issuers": (
        *("b2", "warp == cfg.issuer_warp and", "warp in (1, 2) and"),
        "Race~two products write t_acc[:, 0:16], in no fixed order",
    ),
    "illegal allocation": (
        *("b1", ALLOCATE, "tcgen05_alloc(slot, 48)"),
        "BadAccess~cannot give 48 columns~power of two",
    ),
    "growing allocation": (
        *("b1", ALLOCATE, f"{ALLOCATE}; tcgen05_alloc(slot, 64)"),
        "BadAccess~an allocation of 64 columns follows one of 32",
    ),
    "allocation with no room": (
        *("b1", ALLOCATE, "tcgen05_alloc(slot, 512); tcgen05_alloc(slot, 32)"),
        "Deadlock~for tensor memory, of whose 512 columns the block holds 512 already",
    ),
    "allocation after the promise": (
        *("b1", ALLOCATE, f"tcgen05_relinquish(); {ALLOCATE}"),
        "BadAccess~after the block has given up its right to",
    ),
    "missing allocation": (
        *("b1", "load_shared(self.slot) + tmem_address", "tmem_address"),
        "BadAccess~columns that are not allocated",
    ),
    "past the allocation": (
        *("b1", "self.first + column)", "self.first + column + 24)"),
        "BadAccess~past the 32 columns of t_acc",
    ),
    "missing release": (
        *("b1", "    t_acc.free()\n", ""),
        "BadAccess~the block ends, and has not freed t_acc",
    ),
    "early release": (
        *("b1", FREE, "    t_acc.free()"),
        "t_acc is~freed~free it last",
    ),
    "release during a product": (
        *("b1", "        done.wait(step % 2)", "        cuda.syncthreads(); t_acc.free()"),
        "Race~t_acc is freed while a product may still be writing it",
    ),
    "release of too much": (
        *("b1", "self.slot), self.layout.columns)", "self.slot), 64)"),
        "BadAccess~t_acc has 32 columns, and 64 are freed",
    ),
    "wgmma's descriptor": (
        *("b1", "a + a_step", "a + a_step - 2**46"),
        "BadAccess~A's descriptor is wgmma's: tcgen05 needs bit 46 set",
    ),
    "descriptor with another swizzle": (
        *("b1", "b + b_step", "b + b_step - 2**62"),
        "BadAccess~B's descriptor disagrees with s_b~swizzle is 64 bytes, but the tile's is 32",
    ),
    "descriptor with another stride": (
        *("b1", "a + a_step", "a + a_step - 2**35"),
        "BadAccess~A's descriptor disagrees with s_a: it steps 128 bytes for 8 lines",
    ),
    "descriptor with another type": (
        *("b1", INSTRUCTION, f"{INSTRUCTION} | 0x480"),
        "BadAccess~it is read as bfloat16, but holds float16",
    ),
    "descriptor with another order": (
        *("b1", INSTRUCTION, f"{INSTRUCTION} ^ 0x8000"),
        "BadAccess~A's descriptor disagrees with s_a",
    ),
    "nonsense for a descriptor": (
        *("b1", INSTRUCTION, "0"),
        "BadAccess~an instruction descriptor asks for 0×0",
    ),
}


def broken(name):
    version, old, new, _ = MISTAKES[name]
    sizes = {"b1": {}, "b2": {"stages": 2}, "b5": {"stages": 2, "blocks": 1}}[version]
    a, b = operands(8, 48 if version == "b5" else 16, 64)
    c = np.zeros((8, b.shape[1]), np.float16)
    return mb.edit(small(version, tile_n=16, **sizes), old, new).launch(a, b, c), c, exact(a, b)


@pytest.mark.parametrize("name", MISTAKES)
def test_caught_on_every_seed(name):
    (version, *_, words), launch = MISTAKES[name], broken(name)[0]
    for seed in range(3):
        with pytest.raises(mb.KernelError) as caught:
            mb.simulate(launch, seed=seed)
        message = " ".join(f"{caught.typename}: {caught.value}".split())
        assert re.search(re.escape(words).replace(r"\~", ".*"), message), message
        assert re.search(rf"in block .*{version}\w*\.py:\d+ .* Fix: ", message)


@pytest.mark.parametrize("name", ["no fence before a load", "no wait for a load"])
def test_these_are_caught_although_the_numbers_come_out_right(name):
    launch, c, want = broken(name)
    mb.simulate(launch, checks=False)
    assert_same(c, want)


@pytest.mark.parametrize("name", ["done said by the thread", "stage reused too soon"])
def test_products_really_are_late(name):
    """With no checks, an arrival in place of a commit gives wrong numbers under some schedule."""
    launch, c, want = broken(name)
    assert any(
        mb.simulate(launch, seed=seed, checks=False) and (c != want).any() for seed in range(24)
    )


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100", "sm_120a"])
def test_a_gpu_that_lacks_tcgen05(arch):
    launch = small("b1").launch(*np.zeros((3, 8, 8), np.float16))
    with pytest.raises(mb.UnsupportedInstruction, match=f"{arch} has no tcgen05_alloc"):
        mb.simulate(launch, arch=arch)

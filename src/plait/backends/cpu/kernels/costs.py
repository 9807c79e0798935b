"""The numbers behind the estimates that choose a product's algorithm, blocks and split.

They describe a typical processor, not this one, so all machines of a target choose alike.
A *shared* operand is staged once for all work items, instead of by each item that needs it.
"""

from typing import NamedTuple

from plait.backends.cpu.jit.targets import Target


class Rates(NamedTuple):
    """The numbers in which a Xeon differs most from other processors."""

    spill_share: float  # This much of the bytes that spill from L2 is charged as far memory.
    stream_cycles_per_byte: float  # Reading a shared operand back, where that is the limit.
    apart_bytes: int  # Points that are staged apart, at this size in all, cost as much as memory.
    point_cycles: float  # One vector in one pass of a Winograd transform,
    term_cycles: float  # and more for each vector that it is made from.


_AMD, _XEON = Rates(1 / 8, 1 / 12, 16 << 20, 1.4, 0.35), Rates(1 / 2, 1 / 4, 64 << 20, 2.2, 0.5)


def rates(target: Target) -> Rates:
    """These two targets are mostly AMD's cores, with a faster last cache and more vector units."""
    return _AMD if target.family == "avx2" or target.name == "avx512_bf16" else _XEON


# Memory.
NEAR_CYCLES_PER_BYTE = 1 / 100  # For a block that the multiplying finds in the L2 cache.
FAR_CYCLES_PER_BYTE = 1 / 16  # For memory beyond the L2 cache.
REMOTE_CYCLES_PER_BYTE = 1 / 5  # For memory beyond the last cache too.
LAST_CACHE_BYTES = 8 << 20
L1_SHARE = 0.6  # A panel of B may fill this much of the L1 cache, since A and C need room too.
L1_MISS_FACTOR = 1.03  # The multiplying is this much slower with a larger panel.
L2_SHARE = 0.6  # An item's blocks may fill this much of the L2 cache before they start to spill.
NEAR_SHARE = 1 / 4  # A shared operand that fills less of the L2 cache than this stays in it.
SHARED_BLOCK_SHARE = 1 / 4  # A shared block only passes through L2, so this much of it counts.
REREAD_DIVISOR = 3  # Reading a shared operand back overlaps with multiplying, so a third counts.
KEPT_SHARE = 0.8  # Shared operands stay in L2 while they and an item's own blocks fill this much.
HELD_BYTES = 4 << 20  # One core's staged blocks stay in the last cache, up to this size.
# For each thread. A larger result is stored past the caches, which it would leave unread anyway.
CACHED_PER_THREAD = 8 << 20
STAGED_SHARE = 1 / 8  # Of that, for a staged matrix, which other threads read.

# The register tile.
LOADS_PER_CYCLE = 2
VECTOR_UNITS = 3  # Vector instructions of any kind in a cycle.
TILE_CYCLES = 16  # Entering and leaving a tile's loops.
ACCUMULATOR_CYCLES = 1.5  # Zeroing one vector of a tile, and adding it to C.
LOOP_START_STEPS = 0.5  # Starting the sum's innermost loop, in steps of that loop.

# A multiplier of whole matrices.
TILED_STEP_CYCLES = 3  # The least for one word of a sum: the latency, and the loads of matrices.
UNFOLD_CYCLES = 1.5  # Copying one vector of A into a plain matrix.
CONFIGURE_CYCLES = 300  # Setting up its registers, once for each block.

# Staging (copying an operand into blocks) and draining (storing a block of results).
# A *run* is a stretch of neighbouring elements.
VECTOR_CYCLES = 1  # Copying one vector of a run.
GATHER_CYCLES = 1  # Copying one element, where a vector must be put together lane by lane.
RUN_CYCLES = 4  # The addresses and the loop of one run.
JUMP_CYCLES = 25  # A gap after a run, which prefetchers do not follow.
PATCH_CYCLES = 40  # Finding the bounds of one block of A.
PART_CYCLES = 6  # Merging a block's share of one column's statistics, as a batch norm needs.
FOLD_CYCLES = 3  # Moving one element of an input whose stride is folded into its channels.

# Winograd.
TRANSFORM_ROW_CYCLES = 6  # The addresses and the loop of one line of a tile.
APART_CHANNELS = 48  # The fewest, in and out, with which points may get items of their own.
# What a tile must save for each time that it adds the usual rounding error: both of these.
GROWTH_CYCLES, GROWTH_SHARE = 2000, 1 / 1000

# Threads.
ITEM_CYCLES = 300  # Claiming a work item.
CALL_CYCLES = 5000  # The barrier between two kernel calls.
THREADS = 8  # Idle time is estimated for at least this many, whatever the machine has,
THREAD_CYCLES = 2.5e6  # and for one for each such stretch of a longer product.
IDLE_ITEMS = 1 / 2  # How long each thread waits at the end of a call, in items.
SMALL_CYCLES = 20 * CALL_CYCLES  # Up to this, a product is too short for idle threads to matter.
LARGE_CYCLES = 16e6  # Above this, a product should have an item for each stretch
LONGEST_ITEM_CYCLES = 6.5e5  # of this length, until it has many.
MANY_ITEMS = 64  # Enough work items to keep a large machine busy.
MOVING_ITEMS = 256  # The same for a call that only stages or drains. Its items are short.
STARVED_SHARE = 1 / 2  # A large product with fewer items takes up to this much longer.

# Batch sizes.
USUAL_SAMPLES = 16  # Kernels are planned for this many, and serve any number,
USUAL_ROWS = 3072  # or for this many rows of a matmul, if it has more than `FEW_ROWS`.
FEW_ROWS = 256
OWN_KERNEL_GAIN = 1.1  # A product that would be this much faster with other kernels gets them.

"""Limits that every plan must respect: the scratch, and the capacity of exact accumulators."""

from cute_vsum.plan import fixed_point
from cute_vsum.plan.spec import KernelSpec


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def ceil_log2(value: int) -> int:
    return max(value - 1, 0).bit_length()


def scratch_words(spec: KernelSpec, splits: int, groups: int = 1) -> int:
    """Return the scratch that one tile of outputs needs."""
    if splits == 1 and spec.finish != "two_pass":
        return 0
    if spec.is_exact or spec.finish == "atomic":
        return groups * spec.partial_words + 1  # all splits add into one place, then take a ticket
    return groups * spec.partial_words * splits


def max_packets_per_thread(spec: KernelSpec) -> int:
    """Return how many packets a thread may add: a whole number of batches of loads."""
    if not spec.is_exact:
        return 2**62
    # 64-bit integers, loaded or made by squaring, are deposited as two halves.
    halves = spec.element == "int64" or (spec.element == "int32" and spec.transform == "square")
    items = fixed_point.ADDITIONS_PER_THREAD[spec.accumulator] // (2 if halves else 1)
    ragged_ends = 2  # single elements from either end of a span
    return (items - ragged_ends) // (spec.packet_items * spec.loads) * spec.loads


def exact_table_rows(spec: KernelSpec) -> int:
    """Return the 64-bit cells of shared memory in each thread's exact accumulator."""
    return fixed_point.BINS if spec.accumulator == "bins" else spec.partial_words

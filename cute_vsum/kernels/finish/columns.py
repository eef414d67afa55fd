"""Turns a column tile's sums over through shared memory, so that neighbouring threads share one output."""

from cutlass import Int32, Int64, cute

from cute_vsum.kernels.accumulate import registers
from cute_vsum.kernels.accumulate.registers import State, Sums
from cute_vsum.kernels.finish import team
from cute_vsum.kernels.load import strided
from cute_vsum.kernels.load.place import Place
from cute_vsum.kernels.load.strided import Views
from cute_vsum.kernels.primitives import memory
from cute_vsum.plan.spec import KernelSpec

BANK_WORDS = 16  # 64-bit words across the banks of shared memory


def put_down(spec: KernelSpec, state: State, place: Place) -> cute.Pointer:
    """Every thread of the block must call this."""
    cells = memory.shared_array(registers.word_type(spec), len(state[0]) * spec.width * _pitch(spec))
    for item, sums in enumerate(state):
        team.write(cells + (item * _pitch(spec) + place.thread), spec.width * _pitch(spec), sums)
    cute.arch.sync_threads()
    return cells


def pick_up(
    spec: KernelSpec, cells: cute.Pointer, place: Place, views: Views, first: Int32
) -> tuple[Sums, Place]:
    """Return this thread's share of one output from `first` on, and its place in that output's new team."""
    adders = Int32(1) << views.log_adders
    local = first + (place.thread >> views.log_adders)
    owner, item = local >> (spec.width.bit_length() - 1), local & (spec.width - 1)
    exists, offsets = strided.find_output(spec, views, place.tile, owner)
    seat = place._replace(
        member=place.thread & (adders - 1),
        members=adders,
        team=local,
        teams=place.teams * spec.width,
        active=exists,
        output=offsets[-1] + Int64(item) * views.item_strides[-1],
    )
    return _add_members(spec, cells + (item * _pitch(spec) + owner), place, seat), seat


@cute.jit
def _add_members(spec: KernelSpec, cells: cute.Pointer, place: Place, seat: Place) -> Sums:
    sums, member = registers.zero(spec), seat.member
    while seat.active & (member < place.members):
        other = team.read(spec, cells + member * place.teams, spec.width * _pitch(spec))
        sums = registers.merge(spec, sums, other)
        member += seat.members
    return sums


def _pitch(spec: KernelSpec) -> int:
    return spec.max_threads + BANK_WORDS // spec.width  # keeps one vector's outputs on different banks

"""The prepared call for a list of tensors: to one result, to one for each, or into an exact state.

Several pieces meet unrounded, as float64 subtotals or in an exact state.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from cute_vsum.ir import dtypes
from cute_vsum.plan import layout
from cute_vsum.runtime import call, checks, memory, states
from cute_vsum.runtime.call import Results
from cute_vsum.runtime.checks import DTYPES
from cute_vsum.runtime.memo import Memo, picker
from cute_vsum.runtime.options import Options
from cute_vsum.runtime.pieces import Piece, cut
from cute_vsum.runtime.recipe import allocator_of, check_count
from cute_vsum.support.torch_private import PLAIN_TYPES, bump_versions, is_traced

Convert = Callable[[Options, Sequence[Tensor]], Sequence[Tensor]]  # into types that a list can hold

_is_nested = attrgetter("is_nested")


class ListCall:
    """A checked sum, for tensors like those that it was made with. There is at least one."""

    def __init__(self, options: Options, tensors: Sequence[Tensor], out: Tensor | None) -> None:
        kinds = list(map(attrgetter("dtype", "device", "layout", "is_nested"), tensors))
        self._result = checks.check_list(options, tensors, map(kinds.index, dict.fromkeys(kinds)), out)
        everything = tensors if out is None else (*tensors, out)
        memory.check_unwrapped(everything)
        self.options = options
        self.requires_grad = any(map(attrgetter("requires_grad"), everything))
        self._shape = checks.list_shape(options, len(tensors))
        self._allocate = allocator_of(tensors[0])
        self._single = options._replace(dtype=None, default_float=None, form="one")
        self._pieces = cut(tensors, keep_empty=options.form == "each")
        self._type_pickers: list[Callable[[Sequence[Tensor]], Sequence[Tensor]]] = []
        # A later piece must not be refused after an earlier one's write.
        if len(self._pieces) > 1 or options.sink == "state":
            for piece in self._pieces:
                check_count(piece.name, piece.count, self._needs_state(piece))

    def run(
        self, tensors: Sequence[Tensor], out: Tensor | None = None, keep_divisors: bool = False
    ) -> Results:
        options, dtype = self.options, DTYPES[self._result]
        if keep_divisors:
            roots, _ = run(options._replace(dtype=torch.float64), tensors)
            return call.run(Options(dim=(-1,), dtype=dtype), [roots[..., None]])[0], roots

        located = [(piece, piece.locate(tensors)) for piece in self._pieces]
        if out is None:
            out = self._allocate(self._shape, (1,) * len(self._shape), dtype)
        elif options.sink != "state":
            _check_out(out, tensors, located)
            if out.is_neg() or out.is_conj():
                return out.copy_(run(options._replace(dtype=dtype), tensors)[0].view(out.shape)), None
            bump_versions((out,))

        if options.sink == "state" and len(located) > 1:
            with states.restored_on_failure(out):
                for piece, addresses in located:
                    piece.write(self._single, tensors, addresses, out)
        elif options.form == "each" or len(located) == 1:
            for piece, addresses in located:
                piece.write(self._single, tensors, addresses, out, each=options.form == "each")
        elif options.sink != "state":
            self._write_total(tensors, located, out)
        return out, None

    def by_type(self, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """Return the tensors of each type, sooner than a look at each would."""
        if not self._type_pickers:
            types = [tensor.dtype for tensor in tensors]
            self._type_pickers = [
                picker([position for position, own in enumerate(types) if own == dtype])
                for dtype in dict.fromkeys(types)
            ]
        return [pick(tensors) for pick in self._type_pickers]

    def _needs_state(self, piece: Piece) -> bool:
        options, result = self.options, DTYPES[self._result]
        return options.sink == "state" or states.is_needed(options.precision, result, piece.dtype)

    def _write_total(
        self, tensors: Sequence[Tensor], located: list[tuple[Piece, list[int]]], out: Tensor
    ) -> None:
        exact = [pair for pair in located if self._needs_state(pair[0])]
        rough = [pair for pair in located if not self._needs_state(pair[0])]
        if exact and dtypes.is_complex(self._result):  # a state is real
            for part, target in ((torch.real, out.real), (_imaginary, out.imag)):
                run(self.options._replace(dtype=None), list(map(part, tensors)), target)
            return
        if exact:
            state = states.zero(out.device)
            for piece, addresses in exact:
                piece.write(self._single._replace(precision="exact", sink="state"), tensors, addresses, state)
            if not rough and self.options.sink == "total":
                return states.write_result(state, out)

        subtotals = out.new_empty(len(rough) + bool(exact), dtype=DTYPES[dtypes.widest(self._result)])
        for (piece, addresses), subtotal in zip(rough, subtotals.unbind(), strict=False):
            piece.write(self._single._replace(sink="total"), tensors, addresses, subtotal)
        if exact:
            states.write_result(state, subtotals[-1])
        call.run(Options(sink=self.options.sink), [subtotals], out)


_calls: Memo[ListCall] = Memo(max_keys=64)


def find(given: Options, tensors: Sequence[Tensor], out: Tensor | None) -> ListCall | None:
    """As `call.find`."""
    if is_traced() or (key := _key(given, tensors, out)) is None:
        return None
    everything = tensors if out is None else (*tensors, out)
    return next((known for matches, known in _calls.candidates(key, ()) if matches(*everything)), None)


def prepare(
    given: Options, options: Options, tensors: Sequence[Tensor], out: Tensor | None
) -> ListCall | None:
    """As `call.prepare`. There is no call for an empty list."""
    everything = tensors if out is None else (*tensors, out)
    if (key := _key(given, tensors, out)) is None or not all(map(memory.has_storage, everything)):
        return None
    new = ListCall(options, tensors, out)
    if _calls.has_seen(key):
        _calls.keep(key, everything, new)
    return new


def prepared(options: Options, tensors: Sequence[Tensor], out: Tensor | None) -> ListCall | None:
    return find(options, tensors, out) or prepare(options, options, tensors, out)


def run(
    options: Options, tensors: Sequence[Tensor], out: Tensor | None = None, keep_divisors: bool = False
) -> Results:
    """Sum tensors that have memory, whatever their class, with no regard to gradients or torch's modes."""
    list_call = prepared(options, tensors, out) or ListCall(options, tensors, out)
    return list_call.run(tensors, out, keep_divisors)


def _key(given: Options, tensors: Sequence[Tensor], out: Tensor | None) -> Hashable:
    """Return None unless there are tensors, all plain and not nested."""
    everything = tensors if out is None else (*tensors, out)
    if not tensors or not PLAIN_TYPES.issuperset(map(type, everything)) or any(map(_is_nested, everything)):
        return None
    return given, len(tensors), tensors[0].shape, tensors[-1].shape, out is None


def _check_out(out: Tensor, tensors: Sequence[Tensor], located: list[tuple[Piece, list[int]]]) -> None:
    memory.check_out(out)
    begin = out.data_ptr()
    end = begin + layout.footprint(out.shape, out.stride()) * out.element_size()
    for piece, addresses in () if out.is_meta else located:
        for position, address, reach in zip(piece.positions, addresses, piece.reaches, strict=True):
            if address < end and begin < address + reach:
                memory.check_disjoint(tensors[position], out, f"tensors[{position}]")


def _imaginary(tensor: Tensor) -> Tensor:
    return tensor.imag if tensor.is_complex() else tensor.new_empty(0)

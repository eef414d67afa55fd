"""Puts our sums in the place of torch's kernels.

`switch` is the user's side and `registration` the dispatcher's. `operators` lists a predicate and an
implementation for each operator: the first states torch's rules, and the second calls the runtime.
"""

from cute_vsum.overriding.switch import override

"""Puts our sums in the place of torch's kernels.

`switch` is the user's side and `registration` the dispatcher's. `operators` lists the kernels, which state
torch's rules for each operator and then call the runtime.
"""

from cute_vsum.overriding.switch import override

# %% [markdown]
# # How it works
#
# A large sum reads each byte once, so memory sets its speed. Each thread block adds up a part of the input,
# and what is left to win is in how these partial sums are combined. This example looks inside the package;
# of what it imports, only `reduce` is public. docs/architecture.md follows a whole call.

# %%
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import cute_vsum
from cute_vsum.bench.timing import measure
from cute_vsum.ir import Problem
from cute_vsum.plan.accumulators import FLOAT64
from cute_vsum.plan.grids import span_grid
from cute_vsum.plan.planner import Planner
from cute_vsum.plan.tuning import Card

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    print("No GPU: this shows the kernels and the plans, and skips the timing.")

# %% [markdown]
# ## The two kernels
#
# In the tile kernel each thread loads 16 bytes at a time and adds them up, and the block adds its threads'
# sums. The final-reduce kernel adds the blocks' partial sums, for `strategy="two_pass"`. `spec` holds all
# that is fixed at compile time, such as the types.

# %%
source = (Path(cute_vsum.__file__).parent / "kernels" / "tile.py").read_text()
print(source[source.index("@cute.kernel") : source.index("@cute.kernel\ndef repair")])

# %% [markdown]
# ## The plan
#
# One compiled kernel serves every length. The planner picks the block size and the grid from a table; here is
# what it does for an H100.

# %%
h100 = Card("H100", 90, 132, threads_per_multiprocessor=2048, shared_bytes_per_multiprocessor=228 * 1024)
planner = Planner(Problem(), FLOAT64, "auto", h100)
lengths, grids = [2**power for power in range(10, 27, 2)], []
for length in lengths:
    kind, _ = planner.classify_rows(outputs=1, count=length, addresses=[0], is_total=True)
    (step,) = planner.plan(kind)
    grids.append(span_grid(step.spec, step.tile, length))
for length, grid in zip(lengths, grids, strict=True):
    print(f"{length:>12,} elements: {grid.splits:>5} blocks of {grid.threads} threads")

# %% [markdown]
# ## The strategies
#
# - `two_pass` pays for a second launch.
# - `atomic` adds the partial sums as they come, so its last bits vary. Each block also raises a counter,
#   to learn whether it is the last.
# - `single_pass`, the default, has its last block wait for the partial sums. They are stored so that none
#   is zero, and need no counter.

# %%
strategies = ["single_pass", "two_pass", "atomic"]
x = torch.ones(lengths[-1] if device == "cuda" else 1000, device=device)
assert all(cute_vsum.reduce(x, strategy=name).item() == len(x) for name in strategies)

figure, axes = plt.subplots(layout="constrained")
if device == "cuda":
    out, races = x.normal_().new_empty(()), []
    for length in lengths:
        calls = {name: partial(cute_vsum.reduce, x[:length], out, strategy=name) for name in strategies}
        calls["torch.sum"] = partial(torch.sum, x[:length], None, out=out)
        for call in calls.values():
            call()
        races.append(measure(calls, "dirty", x, repeats=50))
    for name in races[0]:
        axes.plot(lengths, [times[name] - times["single_pass"] for times in races], ".-", label=name)
    axes.set(title=torch.cuda.get_device_name(), ylabel="microseconds more than single_pass takes")
    axes.legend()
else:
    axes.plot(lengths, [grid.splits for grid in grids], ".-")
    for length, grid in zip(lengths, grids, strict=True):
        axes.annotate(grid.threads, (length, grid.splits), (-4, 6), textcoords="offset points", ha="right")
    axes.set(title="The launch planned for an H100, with each block's threads", ylabel="blocks", yscale="log")
    axes.margins(0.1)
axes.set(xscale="log", xlabel="float32 elements")
figure.savefig("strategies.png")
print("wrote strategies.png")

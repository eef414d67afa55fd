# %% [markdown]
# # Accuracy
#
# Each addition rounds. Whether that shows in the total depends on the condition number,
# `sum(|x|) / |sum(x)|`: how much of the input cancels.

# %%
import math

import matplotlib.pyplot as plt
import torch

import cute_vsum

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    print("No GPU: this runs the CPU path on a small input, and skips the kernels.")

sums = {
    "torch.sum": torch.sum,
    "fast (float32)": lambda x: cute_vsum.reduce(x, precision="fast"),
    "high (float64)": cute_vsum.reduce,
    "exact": lambda x: cute_vsum.reduce(x, precision="exact"),
}

# %% [markdown]
# ## Three small cases
#
# The first loses its ones in float32, and the second in float64 too. The third lies just above a tie,
# by less than float64 can hold, so only the exact sum rounds it up.

# %%
for values in ([2.0**30, 1, 1, -(2.0**30)], [2.0**60, 1, 1, -(2.0**60)], [1, 2.0**-24, 2.0**-80]):
    x = torch.tensor(values, device=device)
    print(values, {name: total(x).item() for name, total in sums.items()})

# %% [markdown]
# ## Error against the condition number
#
# Ordinary values hide among large pairs that cancel. float32 accumulation is soon wrong in every
# digit, and float64 follows some nine orders of magnitude later.

# %%
torch.manual_seed(0)
count = 2**18 if device == "cuda" else 2**12
conditions, errors = [], {name: [] for name in sums}
for spread in range(0, 81, 4):
    large = torch.rand(count) * 2.0 ** (torch.rand(count) * spread)
    x = torch.cat([large, -large, torch.rand(count)])[torch.randperm(3 * count)].to(device)
    truth = torch.tensor(math.fsum(x.tolist())).item()
    conditions.append(math.fsum(x.abs().tolist()) / truth)
    for name, total in sums.items():
        errors[name].append(abs(total(x).item() - truth) / truth)
assert not any(errors["exact"])

figure, axes = plt.subplots(layout="constrained")
for name, relative_errors in errors.items():
    axes.plot(conditions, relative_errors, ".-", label=name)
axes.set_yscale("symlog", linthresh=1e-7)
axes.set(xscale="log", xlabel="condition number", ylabel="relative error", ylim=(-5e-8, None))
axes.legend()
figure.savefig("accuracy.png")
print("wrote accuracy.png")

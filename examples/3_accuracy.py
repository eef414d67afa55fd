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
# ## Products and squares
#
# They are taken in float64 too, so a dot product keeps its low bits, and a float32 norm does not overflow
# on the way to its root.

# %%
x, y = torch.tensor([[4097.0, -4096], [4097, 4098]], device=device)
print("dot product:", {"torch": (x * y).sum().item(), "cute_vsum": cute_vsum.reduce(x, weights=y).item()})
x = torch.tensor([3.0, 4], device=device) * 2.0**70
print("norm:", {"torch": x.norm().item(), "cute_vsum": cute_vsum.norm(x).item()})

# %% [markdown]
# ## Correct bits against the condition number
#
# Ordinary values hide among large pairs that cancel. A float32 result has 24 bits. Adding in float32 soon
# gets all of them wrong, and adding in float64 follows some nine orders of magnitude later.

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
for (name, relative_errors), style in zip(errors.items(), ["s-", "x--", "o-", ".--"], strict=True):
    correct_bits = (-torch.tensor(relative_errors).log2()).clamp(0, 24)
    axes.plot(conditions, correct_bits.tolist(), style, label=name, fillstyle="none")
axes.set(title=f"Sums of {3 * count:,} float32 values, on {device}", xscale="log", yticks=range(0, 25, 4))
axes.set(xlabel="condition number (more cancels to the right)", ylabel="correct bits of the result")
axes.legend(loc="center right")
figure.savefig("accuracy.png")
print("wrote accuracy.png")

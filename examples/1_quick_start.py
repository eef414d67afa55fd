# %% [markdown]
# # Quick start
#
# `cute_vsum.reduce` stands in for `torch.sum`. CUDA tensors go to its kernels. CPU tensors get the same
# guarantees from NumPy, but not the speed.

# %%
import torch

import cute_vsum

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    print("No GPU: this runs the CPU path on a small input, and skips the CUDA graph.")

x = torch.randn(4096 if device == "cuda" else 64, 1024, device=device)
print("total:", cute_vsum.reduce(x))
print("column sums:", cute_vsum.reduce(x, dim=0)[:3])

# %% [markdown]
# The second argument is `out`, not `dim`. It may be a view, such as one cell of a log.

# %%
log = torch.zeros(3, device=device)
for step in range(3):
    cute_vsum.reduce(x[step], log[step])
print("log:", log)

# %% [markdown]
# Every type and view is read in place. The total is rounded once, so a narrow type loses nothing
# on the way.

# %%
print("count:", cute_vsum.reduce(x > 0))
print("every other column:", cute_vsum.reduce(x[:, ::2]))
print("bfloat16 into float32:", cute_vsum.reduce(x.bfloat16(), dtype=torch.float32))

# %% [markdown]
# Masks, weights, means and norms also read their input once, and make no temporary.

# %%
print("mean of the positives:", cute_vsum.mean(x, where=x > 0))
print("dot product:", cute_vsum.reduce(x[0], weights=x[1]))
print("row norms:", cute_vsum.norm(x, dim=-1)[:3])
print("norm of two tensors as one vector:", cute_vsum.norm([x[0], x[1]]))

# %% [markdown]
# `by` sums groups of rows, as `index_add_` does, but with the same bits on every run.

# %%
groups = cute_vsum.Groups.from_index(torch.arange(len(x), device=device) % 3, size=3)
print("first column of each group's sum:", cute_vsum.reduce(x, by=groups)[:, 0])

# %% [markdown]
# `precision="exact"` gives the correctly rounded sum, whatever the order or the device.

# %%
hard = torch.tensor([2.0**60, 1, -(2.0**60)], device=device)
print("torch.sum:", hard.sum().item(), " exact:", cute_vsum.reduce(hard, precision="exact").item())

# %% [markdown]
# None of these sums waits for the GPU, so each can be captured in a CUDA graph.

# %%
if device == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = cute_vsum.reduce(x)
    x.fill_(1)
    graph.replay()
    assert total.item() == x.numel()
    print("replayed:", total)

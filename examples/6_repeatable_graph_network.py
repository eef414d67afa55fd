# %% [markdown]
# # A graph network that trains to the same bits twice
#
# A graph network adds up each node's messages. On a GPU torch does that with atomics, in an order that
# changes from run to run, and training magnifies the last bits. The model below is plain torch and knows
# nothing of `cute_vsum`.

# %%
import time

import torch
from torch import nn

import cute_vsum

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    print("No GPU: the override and the backend do nothing here, and torch's CPU sums already repeat.")

nodes, edges, width, steps = (2**16, 2**20, 128, 30) if device == "cuda" else (2**8, 2**12, 16, 30)
communities = 4

# %% [markdown]
# The task is to tell a node's community. Its own features are mostly noise, but most of its neighbours
# belong to the same community.

# %%
torch.manual_seed(0)
labels = torch.arange(nodes, device=device) % communities
receivers, strangers = torch.randint(nodes, (2, edges), device=device)
peers = strangers - labels[strangers] + labels[receivers]
senders = torch.where(torch.rand(edges, device=device) < 0.8, peers, strangers)
features = torch.randn(nodes, width, device=device) + nn.functional.one_hot(labels, width)
degrees = torch.bincount(receivers, minlength=nodes).clamp(min=1)[:, None]


def add_messages(x):
    messages = x.index_select(0, senders)  # its backward is a sum by index too
    return torch.zeros_like(x).index_add_(0, receivers, messages)


class Layer(nn.Module):
    def __init__(self, aggregate):
        super().__init__()
        self.aggregate = aggregate
        self.own, self.neighbours = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return (self.own(x) + self.neighbours(self.aggregate(x) / degrees)).relu()


def train(aggregate=add_messages, backend=None):
    """Return the final weights, the final loss and the milliseconds that a step took."""
    torch.manual_seed(1)
    model = nn.Sequential(*(Layer(aggregate) for _ in range(3)), nn.Linear(width, communities)).to(device)
    if backend is not None and device == "cuda":
        model.compile(backend=backend)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2 / width)
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(features), labels)
        loss.backward()
        optimizer.step()
    final_loss = loss.item()  # which waits for the GPU
    milliseconds = 1e3 * (time.perf_counter() - start) / steps
    return nn.utils.parameters_to_vector(model.parameters()).detach(), final_loss, milliseconds


def train_twice(name, **how):
    """Only the second run is timed, since the first loads or compiles the kernels."""
    (first, _, _), (second, loss, milliseconds) = train(**how), train(**how)
    changed = (first != second).count_nonzero().item()
    print(f"{name}: loss {loss:.4f}, {milliseconds:.2f} ms a step, {changed} of {len(first)} weights differ")
    assert loss < 0.5
    return changed


# %% [markdown]
# Two runs from one seed, first with torch's sums and then with ours. `strict=True` would raise if any sum
# that the override covers went to torch after all.

# %%
train_twice("torch")
with cute_vsum.override(strict=True) as counts:
    assert train_twice("override") == 0
print(counts)

# %% [markdown]
# Both of those write every message to memory. Inductor does not, but it adds with atomics. Our backend
# does neither.

# %%
train_twice("Inductor", backend="inductor")
assert train_twice("our backend", backend=cute_vsum.backend) == 0

# %% [markdown]
# Without a compiler, the model can ask for that sum itself.

# %%
graph = cute_vsum.Groups.from_index(receivers, nodes, rows=senders)
assert train_twice("our function", aggregate=lambda x: cute_vsum.reduce(x, by=graph)) == 0

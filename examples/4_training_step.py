# %% [markdown]
# # A compiled training step
#
# A language model's step has two sums: the mean loss over the tokens that count, and the gradient norm.
# Neither waits for the GPU. Example 6 shows the override, for sums in code that you do not edit.

# %%
import torch
from torch import nn

import cute_vsum

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    print("No GPU: this trains a small model on the CPU path, and skips the kernels.")

torch.manual_seed(0)
vocabulary, width, batch, length = (512, 256, 32, 256) if device == "cuda" else (32, 16, 4, 32)
model = nn.Sequential(nn.Embedding(vocabulary, width), nn.GELU(), nn.Linear(width, vocabulary)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

# %% [markdown]
# One launch sums the losses, counts the mask and divides. It compiles without a graph break, but Inductor
# cannot fuse it with the operations around it.


# %%
@torch.compile(fullgraph=True)
def mean_loss(tokens, targets, mask):
    with torch.autocast(device, torch.bfloat16):
        logits = model(tokens)
    losses = nn.functional.cross_entropy(logits.float().transpose(1, 2), targets, reduction="none")
    return cute_vsum.mean(losses, where=mask)


# %% [markdown]
# The task is to predict each token's successor, in sequences of random length. `clip_grad_norm_` stands in
# for torch's, and sums the squares of all gradients in one launch, in float64.

# %%
history = []
for step in range(30):
    tokens = torch.randint(vocabulary, (batch, length), device=device)
    mask = torch.arange(length, device=device) < torch.randint(1, length, (batch, 1), device=device)
    optimizer.zero_grad()
    loss = mean_loss(tokens, (tokens + 1) % vocabulary, mask)
    loss.backward()
    norm = cute_vsum.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    history.append(loss.detach())
    if step % 10 == 9:
        print(f"step {step + 1}: loss {loss.item():.3f}, gradient norm {norm.item():.3f}")
assert history[-1] < history[0] / 2

# %% [markdown]
# `each=True` gives every tensor's own norm, for a log.

# %%
names, parameters = zip(*model.named_parameters(), strict=True)
norms = cute_vsum.norm([parameter.grad for parameter in parameters], each=True)
for name, value in zip(names, norms.tolist(), strict=True):
    print(f"{name}: gradient norm {value:.4f}")

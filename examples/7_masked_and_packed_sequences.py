# %% [markdown]
# # Masked and packed sequences
#
# Sequences of different lengths are either padded to one length, with a mask, or packed end to end, with
# offsets. This takes each sequence's mean both ways.

# %%
import torch

import cute_vsum
from cute_vsum import Groups

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    print("No GPU: this runs the CPU path, and skips the kernels.")

torch.manual_seed(0)
lengths = torch.tensor([300, 7, 0, 512, 41], device=device)
offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
is_token = torch.arange(512, device=device) < lengths[:, None]

packed = torch.randn(int(offsets[-1]), 64, device=device).bfloat16()
padded = packed.new_full((*is_token.shape, 64), torch.nan)  # padding may hold anything
padded[is_token] = packed

# %% [markdown]
# ## Padded
#
# Multiplying by the mask makes a temporary, lets NaN through and divides by zero for the empty sequence.
# `where` does none of that, and the padding gets a zero gradient.

# %%
mask = is_token[..., None]
by_product = (padded * mask).sum(1) / mask.sum(1)
masked = cute_vsum.mean(padded.requires_grad_(), dim=1, where=mask, empty=0, precision="exact")
print("sequences whose mean is NaN:")
print("  by multiplying:", by_product.isnan().any(1).sum().item())
print("  with where=:", masked.isnan().any(1).sum().item())

masked.sum().backward()
assert not padded.grad[~is_token].any()

# %% [markdown]
# ## Packed
#
# `Groups` says which rows belong together, by offsets or by each row's sequence number. An exact result
# depends on the values alone, so neither the layout nor the order of the tokens changes a bit.

# %%
sequences = Groups.from_offsets(offsets)
pooled = cute_vsum.mean(packed, by=sequences, empty=0, precision="exact")

order = torch.randperm(len(packed), device=device)
owners = Groups.from_index(torch.repeat_interleave(lengths)[order], len(lengths))
shuffled = cute_vsum.mean(packed[order], by=owners, empty=0, precision="exact")

assert torch.equal(pooled, masked)
assert torch.equal(pooled, shuffled)
print("padded, packed and shuffled give the same bits")

# %% [markdown]
# ## Both at once
#
# In fine-tuning only the answer's tokens count towards the loss. A mean over tokens favours long answers,
# and a mean of each sequence's mean weighs all answers alike. Here the second half of a sequence is its
# answer, and the empty sequence's NaN is left out.

# %%
losses = torch.rand(len(packed), device=device)
is_answer = (torch.arange(512, device=device) >= lengths[:, None] // 2)[is_token]

per_token = cute_vsum.mean(losses, where=is_answer)
each = cute_vsum.mean(losses, where=is_answer, by=sequences)
per_sequence = cute_vsum.mean(each, ignore_nan=True)
print("each sequence's loss:", [round(loss, 3) for loss in each.tolist()])
print(f"mean over tokens {per_token.item():.4f}, over sequences {per_sequence.item():.4f}")

answers = [part[len(part) // 2 :] for part in losses.split(lengths.tolist()) if len(part)]
torch.testing.assert_close(per_sequence, torch.stack([answer.mean() for answer in answers]).mean())

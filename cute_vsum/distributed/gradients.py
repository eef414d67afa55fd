"""The front of ordered gradients."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cute_vsum.runtime import checks
from cute_vsum.support import torch_wrappers
from cute_vsum.support.torch_private import SPECTRAL_NORM_BUFFERS


def order_gradients(model: nn.Module, *, average: bool = True) -> None:
    """Give a data-parallel model the gradients of one process that runs the microbatches in order.

    Microbatch i must run on rank i mod the world size, with one forward and one `backward()`, and every rank
    must run as many. Each then communicates, even under `no_sync`. What could not keep the bits is refused,
    here or once it shows.

    Args:
        model: A `DistributedDataParallel`, or the root of `fully_shard`. It is changed in place.
        average: Also divide by the world size, as both do. THAT KEEPS THE BITS ONLY FOR POWERS OF TWO, and
            where no gradient underflows. With False they hold for any size, and the loss must be divided by
            all ranks' microbatches.
    """
    from torch.distributed.fsdp import FSDPModule  # which imports the compiler

    from cute_vsum.distributed import ddp, fsdp

    checks.check_flag("average", average)
    model = torch_wrappers.uncompiled(model)
    if not isinstance(model, (DistributedDataParallel, FSDPModule)):
        raise TypeError(
            "model must be a DistributedDataParallel or a module under fully_shard, not "
            f"{type(model).__name__}; wrap it first. One process needs no call"
        )
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm):
            raise ValueError(
                f"{name} is a SyncBatchNorm, whose statistics depend on the ranks; use BatchNorm"
            )
        if SPECTRAL_NORM_BUFFERS & dict(module.named_buffers(recurse=False)).keys():
            raise ValueError(
                f"{name} is a spectral norm, whose state moves with each rank's own passes; leave it out"
            )
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
            raise ValueError(f"{name} has sparse gradients, which cannot be ordered; pass it sparse=False")
    if isinstance(model, DistributedDataParallel):
        ddp.Order(model, average)
    else:
        fsdp.Order(model, average)

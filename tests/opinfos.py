"""PyTorch's own descriptions of its operators, with samples for each."""

from functools import cache

import pytest
import torch


@cache
def opinfos():
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # importing them freezes torch's flags
        from torch.testing._internal.common_methods_invocations import foreach_reduce_op_db, op_db

    return *op_db, *foreach_reduce_op_db

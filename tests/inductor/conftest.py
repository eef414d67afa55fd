import logging

import pytest
import torch

import cute_vsum
from cute_vsum.inductor import sums


@pytest.fixture
def compiled(device, monkeypatch, caplog):
    """Give `torch.compile` with our backend, switched on for the device under test and with no cache."""
    monkeypatch.setattr(sums, "DEVICES", (device.type,))
    caplog.set_level(logging.INFO, sums.logger.name)
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield lambda function, **options: torch.compile(
            function, backend=cute_vsum.backend, fullgraph=True, **options
        )
    torch.compiler.reset()

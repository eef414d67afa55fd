"""The gather inside the sum, and whole models under our backend, beside Inductor."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_vsum import inductor
from cute_vsum.api import Groups, reduce
from cute_vsum.bench import data, networks
from cute_vsum.bench.networks import Network
from cute_vsum.bench.peers import deterministic
from cute_vsum.bench.race import OURS, Calls, Expected, Race
from cute_vsum.bench.setting import Setting
from cute_vsum.bench.suites import models
from cute_vsum.bench.suites.models import Model, StepRace

GRAPHS = (2**21, 128, 2**17), (2**24, 64, 2**20), (2**20, 256, 2**14)  # edges, width and nodes
# Adding self loops would break a compiled graph.
OPTIONS: dict[str, Any] = {
    "GraphSAGE": {},
    "GCN": {"add_self_loops": False},
    "GAT": {"add_self_loops": False, "heads": 4},
}
MODELS = {
    **{
        name + " with hubs" * has_hubs: Model(
            "torch_geometric", partial(networks.graph_network, name, has_hubs=has_hubs, **options), True
        )
        for name, options in OPTIONS.items()
        for has_hubs in (False, True)
    },
    **{f"small {name}": models.SMALL_MODELS[name] for name in ("GCN", "GIN")},
    **{name: models.MODELS[name] for name in ("GPT-2 small", "mixture of experts")},
}


def gathers(setting: Setting) -> Iterator[Race]:
    """The sum of `x[sources]` by `targets`. cuSPARSE has them sorted, as a matrix."""
    for edges, width, nodes in GRAPHS:
        name, edges, nodes = (
            f"{edges:,} x {width} among {nodes:,}",
            setting.scaled(edges),
            setting.scaled(nodes),
        )
        x = torch.empty(nodes, width, device=setting.device).random_(4)
        yield _gather_race(name, x, *(data.even_index(edges, nodes, x.device) for _ in range(2)))


def backend(setting: Setting) -> Iterator[Race]:
    """Forward and backward of unedited models. Nothing is compiled without a GPU."""
    return models.races_of(MODELS, setting, _model_race)


def _added(x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add_(0, targets, x[sources])


def _gather_race(name: str, x: Tensor, sources: Tensor, targets: Tensor) -> Race:
    new, size = partial(Groups.from_index, targets, len(x), rows=sources), (len(x), len(x))
    ordered, order = targets.sort()
    offsets = torch.searchsorted(ordered, torch.arange(len(x) + 1, device=x.device))
    matrix = torch.sparse_csr_tensor(offsets.int(), sources[order].int(), x.new_ones(len(order)), size)
    calls: Calls = {
        OURS: partial(reduce, x, by=new()),
        "new index": lambda: reduce(x, by=new()),
        "by offsets": partial(
            reduce, x, by=Groups.from_offsets(matrix.crow_indices(), rows=matrix.col_indices())
        ),
        "eager": partial(_added, x, sources, targets),
    }
    if x.is_cuda:
        torch.compiler.reset()
        calls["cuSPARSE"] = partial(torch.mm, matrix, x)
        calls["compiled"] = partial(torch.compile(_added, dynamic=False), x, sources, targets)
    return Race(name, [x], ("clean",), may_wait=True).enter(calls, Expected(_added(x, sources, targets), 0))


def _model_race(name: str, model: Model, network: Network) -> Race:
    parameters = list(network.module.parameters())
    race = StepRace(name, parameters, ("wall",), weighs_memory=parameters[0].is_cuda)
    ways: dict[str, tuple[Any, models.Context]] = {
        OURS: (inductor.backend, nullcontext),
        "Inductor": ("inductor", nullcontext),
    }
    ways |= {"deterministic": ("inductor", deterministic)} if model.is_repeatable else {}
    torch.compiler.reset()
    plain = network.forward_and_backward().double()
    for contender, (compiler, context) in ways.items():
        loss = torch.compile(network.loss, backend=compiler, disable=not parameters[0].is_cuda)
        own, race.contexts[contender] = network._replace(loss=loss), context
        with context():  # a compiled dropout draws other numbers
            slack = models.TOLERANCE * (1 if model.is_repeatable else 10) * plain
            race.enter({contender: own.forward_and_backward}, Expected(plain, slack))
        if contender == OURS and model.is_repeatable:
            models.check_same_bits(name, own, context)
    return race

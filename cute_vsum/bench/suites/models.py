"""Whole training steps of unedited models, with the override and without."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib import util
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.bench import networks, timing
from cute_vsum.bench.networks import Network
from cute_vsum.bench.peers import deterministic
from cute_vsum.bench.race import OURS, Expected, Race
from cute_vsum.bench.setting import Setting
from cute_vsum.overriding import override

MOST_REPEATS = 11
REPEATED_RUNS = 3
TOLERANCE = 0.02  # of the loss and the gradient's norm, which pass through TF32 or bfloat16


class Model(NamedTuple):
    package: str
    build: Callable[[torch.device], Network]
    is_repeatable: bool  # attention's backward has atomics of its own
    has_deterministic_mode: bool = True  # or else torch raises in it


GRAPH_SAGE = partial(networks.graph_network, "GraphSAGE")
MODELS = {
    "GraphSAGE": Model("torch_geometric", GRAPH_SAGE, True),
    "GraphSAGE with hubs": Model("torch_geometric", partial(GRAPH_SAGE, has_hubs=True), True),
    "GraphSAGE, new edges": Model("torch_geometric", partial(GRAPH_SAGE, is_redrawn=True), True),
    "message passing": Model("torch", networks.message_passing, True),
    "segmentation": Model("torch", networks.segmentation, True, has_deterministic_mode=False),
    "GPT-2 small": Model("transformers", networks.gpt2, False),
    "mixture of experts": Model("transformers", networks.mixture_of_experts, False),
}
SMALL_MODELS = {
    "GCN": Model("torch_geometric", partial(networks.graph_network, "GCN", size=networks.SMALL_GRAPH), True),
    "GIN": Model("torch_geometric", networks.gin, True),
    "SchNet": Model("torch_geometric", networks.schnet, True),
}

Context = Callable[[], AbstractContextManager[Any]]


@dataclass
class StepRace(Race):
    """Each contender has a context, which is entered before its clock starts."""

    contexts: dict[str, Context] = field(default_factory=dict)

    def weigh(self, name: str) -> int:
        with self.contexts[name]():
            return super().weigh(name)

    def measure(self, protocol: str, repeats: int) -> dict[str, float]:
        samples: dict[str, list[float]] = {name: [] for name in self.calls}
        for _ in range(min(repeats, MOST_REPEATS)):
            for name, call in self.calls.items():
                with self.contexts[name]():
                    samples[name].append(timing.measure({name: call}, protocol, self.inputs[0], 1)[name])
        return {name: statistics.median(values) for name, values in samples.items()}


def models(setting: Setting) -> Iterator[Race]:
    """A step is forward, backward, clipping and AdamW. The bytes are those of the parameters."""
    return races_of(MODELS, setting, _training_race)


def small(setting: Setting) -> Iterator[Race]:
    """Forward and backward of models whose time is the host's."""
    return races_of(SMALL_MODELS, setting, _small_race)


def races_of(
    chosen: dict[str, Model], setting: Setting, race_of: Callable[[str, Model, Network], Race]
) -> Iterator[Race]:
    for name, model in chosen.items():
        if util.find_spec(model.package) is None:
            print(f"skipped {name}: {model.package} is not installed")
            continue
        with _tf32():
            network = model.build(setting.device)
            race = race_of(name, model, network)
            yield race


def _training_race(name: str, model: Model, network: Network) -> Race:
    parameters = list(network.module.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=0, fused=True)  # so that every step is the same work

    def step() -> Tensor:
        optimizer.zero_grad()
        (loss := network.loss()).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        return torch.stack([loss.detach(), norm])

    if model.is_repeatable and parameters[0].is_cuda:
        check_same_bits(name, network, _switched_on)
    others: dict[str, Context] = (
        {"exact": partial(_switched_on, precision="exact")} if model.is_repeatable else {}
    )
    if model.is_repeatable and model.has_deterministic_mode:
        others["deterministic"] = deterministic
    return _race(name, parameters, step, others)


def _small_race(name: str, _: Model, network: Network) -> Race:
    parameters, step = list(network.module.parameters()), network.forward_and_backward
    unrepeatable = partial(_switched_on, only="unrepeatable")
    if parameters[0].is_cuda:
        check_same_bits(name, network, unrepeatable)
    return _race(name, parameters, step, {"unrepeatable": unrepeatable, "deterministic": deterministic})


def _race(
    name: str, parameters: Sequence[Tensor], step: Callable[[], Tensor], others: Mapping[str, Context]
) -> Race:
    race = StepRace(
        name, parameters, ("wall",), contexts={OURS: _switched_on, "torch": nullcontext, **others}
    )
    torch.manual_seed(0)  # for dropout
    plain = step().double()
    for contender, context in race.contexts.items():
        torch.manual_seed(0)
        with context():
            race.enter({contender: step}, Expected(plain, TOLERANCE * plain))
    return race


def check_same_bits(name: str, network: Network, context: Context) -> None:
    def run() -> Tensor:
        with context():
            loss = network.loss()
            gradients = torch.autograd.grad(loss, list(network.module.parameters()))
        return torch.cat([part.detach().flatten() for part in (loss, *gradients)]).view(torch.int32)

    first, *others = (run() for _ in range(REPEATED_RUNS))
    if not all(map(first.equal, others)):
        raise SystemExit(f"{name} does not give the same bits on every run")


@contextmanager
def _switched_on(**options: Any) -> Iterator[None]:
    """Convolutions must repeat too. Leave no kernel of ours in the way of the other contenders."""
    with override(**options) as switch, torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield
    switch.uninstall()
    if switch.handed_back:
        print(f"some sums were handed back:\n{switch}")


@contextmanager
def _tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)

"""Unedited models with random weights and data. Without a GPU they are tiny."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cute_vsum.bench import data

GRAPH_WIDTH = 128
GRAPH_LAYERS = 3
LARGE_GRAPH, SMALL_GRAPH = (2**17, 2**21), (50_000, 500_000)  # nodes and edges
CLASSES = 16
ATOMS = 24  # of a molecule


class Network(NamedTuple):
    module: nn.Module
    loss: Callable[[], Tensor]

    def forward_and_backward(self) -> Tensor:
        """Return the loss and the norm of one gradient."""
        gradients = torch.autograd.grad(loss := self.loss(), list(self.module.parameters()))
        return torch.stack([loss.detach(), gradients[0].norm()])


def graph_network(
    name: str,
    device: torch.device,
    has_hubs: bool = False,
    is_redrawn: bool = False,
    size: tuple[int, int] = LARGE_GRAPH,
    **options: Any,
) -> Network:
    """One of PyG's models. With `is_redrawn` the edges are a new tensor in each step, as sampled ones are."""
    import torch_geometric.nn

    features, edges, classes = _graph(device, has_hubs, size)
    module = getattr(torch_geometric.nn, name)(GRAPH_WIDTH, GRAPH_WIDTH, GRAPH_LAYERS, **options).to(device)

    def loss() -> Tensor:
        return nn.functional.cross_entropy(module(features, edges.clone() if is_redrawn else edges), classes)

    return Network(module, loss)


def message_passing(device: torch.device) -> Network:
    """A graph network as it is written without a library."""
    features, (senders, receivers), classes = _graph(device, has_hubs=False)
    layers = nn.ModuleList(nn.Linear(GRAPH_WIDTH, GRAPH_WIDTH, device=device) for _ in range(GRAPH_LAYERS))

    def loss() -> Tensor:
        x = features
        for layer in layers:
            x = layer(x.index_add(0, receivers, x[senders])).tanh()
        return nn.functional.cross_entropy(x, classes)

    return Network(layers, loss)


def segmentation(device: torch.device, side: int | None = None) -> Network:
    """Pyramid pooling over a plain encoder, and a decoder with one skip, as in PSPNet and DeepLabv3+."""
    batch, width = (8, 64) if device.type == "cuda" else (2, 4)
    side = side or 8 * width

    def stage(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    early = nn.Sequential(*stage(3, width, 2), *stage(width, 2 * width, 2), *stage(2 * width, 2 * width))
    late = nn.Sequential(*stage(2 * width, 4 * width, 2), *stage(4 * width, 4 * width))
    pyramid = [nn.Sequential(nn.AdaptiveAvgPool2d(n), *stage(4 * width, width, size=1)) for n in (1, 2, 3, 6)]
    middle = nn.Sequential(*stage(8 * width, 4 * width))
    head = nn.Sequential(*stage(6 * width, 4 * width), nn.Conv2d(4 * width, CLASSES, 1))
    module = nn.ModuleList([early, late, *pyramid, middle, head]).to(device)
    images = torch.randn(batch, 3, side, side, device=device)
    classes = torch.randint(CLASSES, (batch, side, side), device=device)

    def resized(x: Tensor, like: Tensor) -> Tensor:
        return nn.functional.interpolate(x, like.shape[2:], mode="bilinear")

    def loss() -> Tensor:
        x = late(skip := early(images))
        x = middle(torch.cat([x, *(resized(level(x), x) for level in pyramid)], 1))
        scores = head(torch.cat([skip, resized(x, skip)], 1))
        return nn.functional.cross_entropy(resized(scores, images), classes)

    return Network(module, loss)


def gin(device: torch.device) -> Network:
    """It pools the atoms of each molecule."""
    from torch_geometric.nn import GIN, global_add_pool

    count, molecule, pairs = _molecules(device, 256)
    bonds = pairs[:, (pairs[0] - pairs[1]).abs() == 1]
    features = torch.randn(len(molecule), GRAPH_WIDTH, device=device)
    module = GIN(GRAPH_WIDTH, GRAPH_WIDTH, 5).to(device)
    return Network(module, lambda: global_add_pool(module(features, bonds), molecule, count).square().mean())


def schnet(device: torch.device) -> Network:
    """It is trained on forces too, so its backward pass is a second derivative."""
    from torch_geometric.nn import SchNet

    _, molecule, pairs = _molecules(device, 64)
    elements = 1 + data.even_index(len(molecule), 9, device)
    places = torch.randn(len(molecule), 3, device=device, requires_grad=True)
    module = SchNet(interaction_graph=lambda at, _: (pairs, (at[pairs[0]] - at[pairs[1]]).norm(dim=1)))
    module.to(device)

    def loss() -> Tensor:
        energies: Tensor = module(elements, places, molecule)
        (forces,) = torch.autograd.grad(energies.sum(), places, create_graph=True)
        return energies.square().mean() + forces.square().mean()

    return Network(module, loss)


def gpt2(device: torch.device) -> Network:
    from transformers import GPT2Config

    tiny = {"n_layer": 1, "n_embd": 24, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    return _language_model(GPT2Config(**({} if device.type == "cuda" else tiny)), device)


def mixture_of_experts(device: torch.device) -> Network:
    from transformers import MixtralConfig

    layers, width, vocabulary = (4, 1024, 32000) if device.type == "cuda" else (1, 32, 64)
    config = MixtralConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_local_experts=8,
        num_experts_per_tok=2,
    )
    return _language_model(config, device)


def _molecules(device: torch.device, count: int) -> tuple[int, Tensor, Tensor]:
    """Return their number, each atom's molecule, and every ordered pair of atoms within one."""
    count = count if device.type == "cuda" else 2
    molecule = torch.arange(count * ATOMS, device=device) // ATOMS
    return count, molecule, (molecule == molecule[:, None]).fill_diagonal_(False).nonzero().t().contiguous()


def _graph(device: torch.device, has_hubs: bool, size: tuple[int, int] = LARGE_GRAPH) -> tuple[Tensor, ...]:
    nodes, edges = size if device.type == "cuda" else (2**7, 2**11)
    senders = data.even_index(edges, nodes, device)
    receivers = (data.power_law_index if has_hubs else data.even_index)(edges, nodes, device)
    features = torch.randn(nodes, GRAPH_WIDTH, device=device)
    return features, torch.stack([senders, receivers]), data.even_index(nodes, CLASSES, device)


def _language_model(config: Any, device: torch.device) -> Network:
    from transformers import AutoModelForCausalLM

    with device:
        module = AutoModelForCausalLM.from_config(config).train()
    tokens = torch.randint(config.vocab_size, (8, 1024) if device.type == "cuda" else (2, 16), device=device)

    def loss() -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            result: Tensor = module(input_ids=tokens, labels=tokens, use_cache=False).loss
        return result

    return Network(module, loss)

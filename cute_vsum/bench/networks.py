"""Unedited models with random weights and data. Without a GPU they are tiny."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cute_vsum.bench import data

GRAPH_WIDTH = 128
GRAPH_LAYERS = 3
CLASSES = 16


class Network(NamedTuple):
    module: nn.Module
    loss: Callable[[], Tensor]


def graph_sage(device: torch.device, has_hubs: bool = False, is_redrawn: bool = False) -> Network:
    """With `is_redrawn` the edges are a new tensor in each step, as those of sampled batches are."""
    from torch_geometric.nn import GraphSAGE

    features, edges, classes = _graph(device, has_hubs)
    module = GraphSAGE(GRAPH_WIDTH, GRAPH_WIDTH, GRAPH_LAYERS).to(device)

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


def _graph(device: torch.device, has_hubs: bool) -> tuple[Tensor, Tensor, Tensor]:
    nodes, edges = (2**17, 2**21) if device.type == "cuda" else (2**7, 2**11)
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

"""Shapes that users sum: those of real models, and seeded random ones."""

import random
from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import NamedTuple


class Shape(NamedTuple):
    """A contiguous tensor, and the dimensions to sum."""

    name: str
    extents: tuple[int, ...]
    dims: tuple[int, ...]


MODELS = (
    Shape("GPT-2 logits", (1024, 50257), (1,)),
    Shape("GPT-2 head bias", (2048, 50257), (0,)),
    Shape("BERT logits", (8, 128, 30522), (2,)),
    Shape("BERT head bias", (8, 128, 30522), (0, 1)),
    Shape("Llama logits, one step", (8, 128256), (1,)),
    Shape("Whisper logits", (448, 51865), (1,)),
    Shape("class scores", (256, 1000), (1,)),
    Shape("class bias", (4096, 10), (0,)),
    Shape("linear bias", (8, 1024, 768), (0, 1)),
    Shape("wide linear bias", (4096, 11008), (0,)),
    Shape("layer norm", (16, 197, 768), (2,)),
    Shape("position embedding", (64, 197, 768), (0,)),
    Shape("mean pooling", (32, 384, 384), (1,)),
    Shape("token losses", (64, 2047), (1,)),
    Shape("NCHW bias, first stage", (32, 64, 112, 112), (0, 2, 3)),
    Shape("NCHW bias, third stage", (64, 256, 14, 14), (0, 2, 3)),
    Shape("NCHW bias, last stage", (128, 2048, 7, 7), (0, 2, 3)),
    Shape("NCHW pooling", (64, 2048, 7, 7), (2, 3)),
    Shape("NCHW colour means", (64, 3, 224, 224), (0, 2, 3)),
    Shape("NCHW to grey", (32, 3, 512, 512), (1,)),
    Shape("per-image loss", (16, 3, 299, 299), (1, 2, 3)),
    Shape("channels-last bias", (32, 56, 56, 96), (0, 1, 2)),
    Shape("channels-last pooling", (64, 7, 7, 1280), (1, 2)),
    Shape("channels-last colour means", (64, 224, 224, 3), (0, 1, 2)),
    Shape("experts' outputs", (4096, 8, 2048), (1,)),
    Shape("two experts' outputs", (8192, 2, 4096), (1,)),
    Shape("experts' load", (16384, 60), (0,)),
    Shape("router weights", (32768, 8), (1,)),
    Shape("grouped heads", (4, 8, 4, 2048, 128), (2,)),
    Shape("attention rows", (8, 12, 577, 577), (3,)),
    Shape("attention over heads", (8, 12, 512, 512), (1,)),
    Shape("head dot products", (8, 1024, 16, 64), (3,)),
    Shape("xyz lengths", (2**21, 3), (1,)),
    Shape("xyz centre", (2**24, 3), (0,)),
    Shape("xyz centres", (4736, 1566, 3), (1,)),
    Shape("ray samples", (65536, 192, 3), (1,)),
    Shape("ensemble", (15, 22569), (0,)),
    Shape("features", (195, 223076), (0,)),
    Shape("stencil", (100003, 81), (1,)),
    Shape("one column", (2**26, 1), (1,)),
)


def random_shapes(seed: int, count: int) -> Iterator[Shape]:
    """2 to 4 dimensions, any of them summed, of 2**14 to 2**26 elements. A third of the extents are round."""
    rng = random.Random(seed)
    while count:
        ndim, bits = rng.randint(2, 4), rng.uniform(14, 26)
        cuts = [0, *sorted(rng.uniform(0, bits) for _ in range(ndim - 1)), bits]
        powers = [high - low for low, high in pairwise(cuts)]
        extents = tuple(2 ** round(power) if rng.random() < 1 / 3 else round(2**power) for power in powers)
        chosen = rng.randrange(1, 2**ndim)
        if 2**14 <= prod(extents) <= 2**26:
            count -= 1
            yield Shape("random", extents, tuple(dim for dim in range(ndim) if chosen >> dim & 1))

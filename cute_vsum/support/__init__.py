"""Small things that several layers need."""

from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

Tensors: TypeAlias = Sequence[Tensor]

"""Puts a Python kernel in the place of one of torch's."""

import warnings
from collections.abc import Callable
from typing import Any

import torch


def replace_kernel(library: torch.library.Library, name: Any, kernel: Callable[..., Any], key: str) -> None:
    """The kernel takes the dispatch keys first. Torch's warning would only tell users what they asked for."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, kernel, key, with_keyset=True, allow_override=True)

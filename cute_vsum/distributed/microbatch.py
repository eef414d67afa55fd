"""Holds a model to one gradient for each parameter and forward pass."""

from typing import NoReturn


class Microbatch:
    """One process adds each gradient as it comes, so two from one rank would have to come first and last."""

    def __init__(self) -> None:
        self.arrived: set[str] = set()
        self._has_begun = False

    def begin(self) -> None:
        self.arrived, self._has_begun = set(), True

    def arrive(self, name: str) -> None:
        if name in self.arrived or not self._has_begun:
            raise RuntimeError(
                f"{name} got a gradient that follows no forward pass of its own, so it cannot be ordered. "
                "Call the wrapped model itself, and then backward() once. If the parameter is used in "
                "several checkpoints, pass them use_reentrant=False"
            )
        self.arrived.add(name)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model with ordered gradients cannot be copied or pickled; use its state_dict()")

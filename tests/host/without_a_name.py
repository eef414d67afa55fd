"""Imports the package once for each private name of torch that it finds, with that name gone.

Each trial is a fork, so that torch is imported once. It prints each feature that was lost.
"""

import ast
import os
import re
import sys
import traceback
import warnings
from operator import attrgetter
from pathlib import Path

import torch
import torch._dynamo  # torch.func imports it, and it needs names that the package can do without

SOURCE = (Path(__file__).parents[2] / "cute_vsum/support/torch_private.py").read_text()
CONSTANTS = {node.value for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.Constant)}
EVAL_FRAME = [f"_C._dynamo.eval_frame.{name}" for name in re.findall(r"frames\.(\w+)", SOURCE)]


def is_in_torch(name):
    try:
        return "_" in name and attrgetter(name)(torch) is not None
    except AttributeError:
        return False


def features(cute_vsum):
    x, index = torch.ones(3), torch.tensor([1, 0, 1])
    leaf, by = x.clone().requires_grad_(), cute_vsum.Groups.from_index(index, 2)
    leaf.grad = x.clone()
    return {
        "out": lambda: cute_vsum.reduce(x, torch.empty(())) == 3,
        "list": lambda: cute_vsum.reduce_all([x, x]) == 6,
        "groups": lambda: cute_vsum.reduce(x, by=by)[1] == 2,
        "backward": lambda: torch.autograd.grad(cute_vsum.reduce(leaf, weights=2 * x), leaf)[0][0] == 2,
        "grad": lambda: torch.func.grad(cute_vsum.reduce)(x)[0] == 1,
        "jvp": lambda: torch.func.jvp(cute_vsum.reduce, (x,), (x,))[1] == 3,
        "ExactSum": lambda: cute_vsum.ExactSum().add(x).result() == 3,
        "clipping": lambda: cute_vsum.clip_grad_norm_([leaf], 9, 1) == 3,
        "zeros": lambda: cute_vsum.reduce(torch._efficientzerotensor(3)) == 0,
        "override": lambda: cute_vsum.override().enable().disable() is None,
    }


def trial(name):
    path, _, last = name.rpartition(".")
    owner = attrgetter(path)(torch) if path else torch
    owner_of = next(own for own in getattr(owner, "__mro__", [owner]) if last in vars(own))
    original = vars(owner_of)[last]
    if owner_of is owner:
        delattr(owner, last)
    else:  # a method of a built-in base class
        setattr(owner, last, Gone())
    import cute_vsum

    setattr(owner, last, original)  # a torch without the name would not use it itself
    for _ in range(3):
        assert cute_vsum.reduce(torch.ones(3)).item() == 3
    for feature, is_right in features(cute_vsum).items():
        try:
            assert all(is_right() for _ in range(3)), feature
        except RuntimeError as error:
            if f"needs torch.{name}," not in str(error):
                raise
            print(f"{name} costs {feature}", flush=True)


class Gone:
    def __get__(self, *_):
        raise AttributeError


def main():
    with warnings.catch_warnings(action="ignore"):  # what forward mode imports, once for all trials
        torch.func.jvp(torch.sum, (torch.ones(1),), (torch.ones(1),))
    failed = []
    for name in sorted(filter(is_in_torch, {*map(str, CONSTANTS), *EVAL_FRAME})):
        if not (child := os.fork()):
            try:
                trial(name)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        failed += [name] * bool(os.waitpid(child, 0)[1])
        print(f"tried {name}", flush=True)
    sys.exit(f"failed without {failed}" if failed else 0)


if __name__ == "__main__":
    main()

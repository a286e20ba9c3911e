"""Runs a Python callable on private copies of its arguments, and sees what it did to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from opassay.data.cases import Function
from opassay.data.errors import UsageError
from opassay.oracle.kernel.reference import same_bits
from opassay.oracle.kernel.regimes import DOMAINS, Argument


class Signature:
    """Separates the tensors of an argument list, however nested, from everything else in it."""

    def __init__(self, args: Sequence[Any], domains: Mapping[int, str]) -> None:
        for position, domain in domains.items():
            if position not in range(len(args)):
                raise UsageError(
                    f"`domains` names argument {position!r}, and there are {len(args)}. Use positions from 0."
                )
            if domain not in DOMAINS:
                raise UsageError(f"The domain {domain!r} is not known. Choose from {', '.join(DOMAINS)}.")
        self._leaves, self._tree = tree_flatten(tuple(args))
        self.arguments: list[Argument] = []
        for position, arg in enumerate(args):
            tensors = [leaf for leaf in tree_leaves(arg) if isinstance(leaf, Tensor)]
            for i, tensor in enumerate(tensors):
                name = f"arg{position}" if tensor is arg else f"arg{position}.{i}"
                self.arguments.append(Argument(name, tensor.detach(), domains.get(position)))
        if not self.arguments and any(isinstance(leaf, np.ndarray) for leaf in self._leaves):
            raise UsageError("The arguments are numpy arrays. Convert them with torch.from_numpy.")

    def args(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        supply = iter(tensors)
        leaves = [next(supply) if isinstance(x, Tensor) else x for x in self._leaves]
        return tuple(tree_unflatten(leaves, self._tree))


@dataclass(frozen=True)
class Outcome:
    outputs: list[Tensor]
    """The very tensors that were returned, so that a later call which overwrites them is seen."""
    arguments: list[Tensor]
    mutated: list[int]


def call(function: Function, signature: Signature, tensors: Sequence[Tensor]) -> Outcome:
    copies = [private_copy(x) for x in tensors]
    with torch.no_grad():
        outputs = flatten_outputs(function(*signature.args(copies)))
    mutated = [i for i, (x, copy) in enumerate(zip(tensors, copies, strict=True)) if not same_bits(x, copy)]
    return Outcome(outputs, copies, mutated)


def flatten_outputs(result: Any) -> list[Tensor]:
    """Tensors in order. Dictionaries go by key, and Python numbers become tensors."""
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, Mapping):
        return flatten_outputs([result[key] for key in sorted(result, key=str)])
    if isinstance(result, tuple | list):
        return [y for item in result for y in flatten_outputs(item)]
    if isinstance(result, Number | np.ndarray | np.generic):
        return [torch.as_tensor(result)]
    if result is None:
        return []
    raise UsageError(f"An output is a {type(result).__name__}. Return tensors, or tuples or dicts of them.")


def private_copy(x: Tensor) -> Tensor:
    """A copy with the same strides and the same surroundings, which `clone` would not keep."""
    if x.is_contiguous():
        return x.clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())

"""A torch module as plain values and arrays, so that it can be saved without pickle.

Only the attributes are stored. Restoring uses classes that are already imported, and runs no code from the file.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from latentgym.estimators.sequence import networks  # noqa: F401  (its classes must be imported to be found)

_DERIVED = ("_flat_weights", "_flat_weight_refs")  # a recurrent layer rebuilds these


def describe_module(module: nn.Module) -> dict[str, Any]:
    defaults = vars(nn.Module())
    attributes = {
        name: _encode(value, name)
        for name, value in vars(module).items()
        if name not in _DERIVED and (name not in defaults or name in ("_parameters", "_buffers", "_modules"))
    }
    return {"class": f"{type(module).__module__}.{type(module).__qualname__}", "attributes": attributes}


def restore_module(description: dict[str, Any]) -> nn.Module:
    name = description["class"]
    kind = next(
        (each for each in _iterate_subclasses(nn.Module) if f"{each.__module__}.{each.__qualname__}" == name), None
    )
    if kind is None:
        raise ValueError(f"The saved network has a {name}; import the module that defines it first.")
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update({name: _decode(value) for name, value in description["attributes"].items()})
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()
    return module


def _iterate_subclasses(kind: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for child in reversed(kind.__subclasses__()):
        yield child
        yield from _iterate_subclasses(child)


def _encode(value: Any, name: str) -> Any:
    if isinstance(value, nn.Module):
        return {"module": describe_module(value)}
    if isinstance(value, torch.Tensor):
        return {"parameter" if isinstance(value, nn.Parameter) else "tensor": value.detach().cpu().numpy().copy()}
    if isinstance(value, dict):
        return {"items": {key: _encode(item, key) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        items = [_encode(item, name) for item in value]
        return items if isinstance(value, list) else tuple(items)
    for namespace in ("functional", "torch") if callable(value) else ():
        if (
            getattr(nn.functional if namespace == "functional" else torch, getattr(value, "__name__", ""), None)
            is value
        ):
            return {namespace: getattr(value, "__name__", "")}
    if value is None or isinstance(value, bool | int | float | str | np.ndarray):
        return value
    raise ValueError(
        f"The module's attribute {name!r} is a {type(value).__name__}, which cannot be saved without pickle."
    )


def _decode(value: Any) -> Any:
    match value:
        case {"module": description}:
            return restore_module(description)
        case {"parameter": array}:
            return nn.Parameter(torch.tensor(array), requires_grad=array.dtype.kind == "f")
        case {"tensor": array}:
            return torch.tensor(array)
        case {"items": items}:
            return OrderedDict({key: _decode(item) for key, item in items.items()})
        case {"functional": name} | {"torch": name}:
            # Tensor operations only: `torch.load` and its like must stay out of a file's reach.
            function = getattr(nn.functional if "functional" in value else torch, name)
            if not hasattr(torch.ops.aten, name):
                raise ValueError(f"The saved network calls {name!r}, which is not a tensor operation.")
            return function
        case list() | tuple():
            return type(value)(map(_decode, value))
    return value

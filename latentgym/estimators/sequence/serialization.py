"""Converts a torch module to plain values and arrays, and back, so that it can be saved without pickle.

A module does not record its constructor's arguments, so a `state_dict` alone cannot rebuild an arbitrary one. Its
description therefore has these entries:

- `class`: the qualified name of its class.
- `attributes`: the instance attributes that its class adds to those of its torch base class.
- `parameters`, `buffers` and `children`: what it has registered with torch, by name.

Restoring registers these on an empty module. It uses only classes that are already imported, does not call their
constructors, and runs no code from the file.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from latentgym.estimators.sequence import networks  # noqa: F401  (its classes must be imported to be found)
from latentgym.estimators.subclasses import iterate_subclasses

# The constructor arguments of `nn.RNNBase`, which it stores under the same names.
RECURRENT_ARGUMENTS = (
    "mode",
    "input_size",
    "hidden_size",
    "num_layers",
    "bias",
    "batch_first",
    "dropout",
    "bidirectional",
    "proj_size",
)
FUNCTION_NAMESPACES = {"functional": nn.functional, "torch": torch}
# The keys within `attributes` under which files up to format version 3 hold each entry.
LEGACY_KEYS = {"parameters": "_parameters", "buffers": "_buffers", "children": "_modules"}


def describe_module(module: nn.Module) -> dict[str, Any]:
    """Return the description of `module` and its children, which shares no memory with them.

    Raises:
        ValueError: if an attribute cannot be saved without pickle.
    """
    parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    children = _get_children(module)
    attributes = {name: value for name, value in _get_attributes(module).items() if name not in children}
    return {
        "class": _get_qualified_name(type(module)),
        "attributes": _encode_items(attributes),
        "parameters": _encode_items(parameters),
        "buffers": _encode_items(buffers),
        "children": _encode_items(children),
    }


def restore_module(description: dict[str, Any]) -> nn.Module:
    """Return a new module, in training mode, from the result of `describe_module`.

    Raises:
        ValueError: if its class is not imported, or it refers to a function that is not a tensor operation.
    """
    if "parameters" not in description:
        description = _convert_legacy_description(description)
    module_class = _find_module_class(description["class"])
    attributes = _decode_items(description["attributes"])
    base_module = _create_base_module(module_class, attributes)
    module = module_class.__new__(module_class)
    # The base module comes last, so that a file cannot replace torch's own state, such as its hooks.
    vars(module).update(attributes | vars(base_module))
    for name, parameter in _decode_items(description["parameters"]).items():
        setattr(module, name, parameter)  # a recurrent layer tracks assignments, but not `register_parameter`
    for name, buffer in _decode_items(description["buffers"]).items():
        module.register_buffer(name, buffer)
    for name, child in _decode_items(description["children"]).items():
        module.add_module(name, child)
    return module


def _convert_legacy_description(description: dict[str, Any]) -> dict[str, Any]:
    """Return a description that has only `class` and `attributes` in the current layout."""
    attributes = dict(description["attributes"])
    entries = {entry: attributes.pop(key)["items"] for entry, key in LEGACY_KEYS.items()}
    return {"class": description["class"], "attributes": attributes, **entries}


def _create_base_module(module_class: type[nn.Module], attributes: Mapping[str, Any]) -> nn.Module:
    """Return an instance of the torch base class of `module_class`, with the state that its constructor sets up."""
    if not issubclass(module_class, nn.RNNBase):
        return nn.Module()
    arguments = {name: attributes[name] for name in RECURRENT_ARGUMENTS}
    return nn.RNNBase(**arguments, device="meta")  # allocates no weights and draws no random numbers


def _get_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the instance attributes that `_create_base_module` either takes or does not set."""
    base_module = _create_base_module(type(module), vars(module))
    base_names = vars(base_module).keys() - RECURRENT_ARGUMENTS
    attributes = {name: value for name, value in vars(module).items() if name not in base_names}
    # Torch's iterators skip what is registered as None, such as the bias of a layer without one; `dir` lists it.
    registered_names = set(dir(module)).difference(dir(type(module)), vars(module))
    return attributes | {name: None for name in sorted(registered_names) if getattr(module, name) is None}


def _get_children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return the direct submodules by name. `named_children` would skip a repeated one, and None in a container."""
    if isinstance(module, nn.ModuleList):
        return {str(index): child for index, child in enumerate(module)}
    if isinstance(module, nn.ModuleDict):
        return dict(module.items())
    descendants = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in descendants if name and "." not in name}


def _get_qualified_name(module_class: type) -> str:
    """Return a name such as `torch.nn.modules.rnn.GRU`."""
    return f"{module_class.__module__}.{module_class.__qualname__}"


def _find_module_class(name: str) -> type[nn.Module]:
    """Return the imported subclass of `nn.Module` that has the qualified `name`."""
    for module_class in iterate_subclasses(nn.Module):
        if _get_qualified_name(module_class) == name:
            return module_class
    raise ValueError(f"The saved network has a {name}; import the module that defines it first.")


def _encode_items(items: Mapping[str, Any]) -> dict[str, Any]:
    """Return `items` with each value encoded."""
    return {name: _encode_value(value, name) for name, value in items.items()}


def _encode_value(value: Any, name: str) -> Any:
    """Return the value of the attribute `name` as plain values and arrays. A dict's only key states the type."""
    match value:
        case None | bool() | int() | float() | str() | np.ndarray():
            return value
        case nn.Module():
            return {"module": describe_module(value)}
        case torch.Tensor():
            type_key = "parameter" if isinstance(value, nn.Parameter) else "tensor"
            return {type_key: value.detach().cpu().numpy().copy()}
        case dict():
            return {"items": _encode_items(value)}
        case list():
            return [_encode_value(item, name) for item in value]
        case tuple():
            return tuple(_encode_value(item, name) for item in value)
    function_name = getattr(value, "__name__", "")
    for namespace_name, namespace in FUNCTION_NAMESPACES.items():
        if callable(value) and getattr(namespace, function_name, None) is value:
            return {namespace_name: function_name}
    raise ValueError(
        f"The module's attribute {name!r} is a {type(value).__name__}, which cannot be saved without pickle."
    )


def _decode_items(items: Mapping[str, Any]) -> dict[str, Any]:
    """Return `items` with each value decoded."""
    return {name: _decode_value(value) for name, value in items.items()}


def _decode_value(value: Any) -> Any:
    """Return the inverse of `_encode_value`."""
    match value:
        case {"module": description}:
            return restore_module(description)
        case {"parameter": array}:
            return nn.Parameter(torch.tensor(array), requires_grad=array.dtype.kind == "f")
        case {"tensor": array}:
            return torch.tensor(array)
        case {"items": items}:
            return OrderedDict(_decode_items(items))
        case {"functional": name}:
            return _get_tensor_operation(nn.functional, name)
        case {"torch": name}:
            return _get_tensor_operation(torch, name)
        case list() | tuple():
            return type(value)(map(_decode_value, value))
    return value


def _get_tensor_operation(namespace: Any, name: str) -> Any:
    """Return the function `name` of `namespace`. A file must not be able to select one such as `torch.load`."""
    # TorchScript registers `save` as an operator, but `torch.save` writes a file.
    if name == "save" or not hasattr(torch.ops.aten, name):
        raise ValueError(f"The saved network calls {name!r}, which is not a tensor operation.")
    return getattr(namespace, name)

"""A device that is not there: it computes on the CPU, and refuses to mix its tensors with the CPU's, as a GPU does.

torch cannot unregister a device, so import this only in a process of its own.
"""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME, aten = "pretend", torch.ops.aten
as_cuda_has = SimpleNamespace(
    **dict.fromkeys(["is_available", "is_initialized"], lambda: True),
    **dict.fromkeys(["current_device", "memory_reserved", "memory_allocated", "_is_in_bad_fork"], lambda *_: 0),
    **dict.fromkeys(["manual_seed", "manual_seed_all", "set_rng_state", "empty_cache", "synchronize"], lambda *_: None),
    device_count=lambda: 1,
    device=nullcontext,
    get_device_name=lambda _: "A pretend device",
    mem_get_info=lambda _: (2**33, 2**33),
    is_bf16_supported=lambda **_: True,
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    get_rng_state=lambda *_: torch.get_rng_state(),  # it draws from the CPU's generator
)
_setup_privateuseone_for_python_backend(NAME, as_cuda_has)
pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def relabelled(tensor):
    """A CPU tensor's memory as a tensor of the device. In DLPack's record, the kind of device follows one pointer."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    ctypes.c_int.from_address(pointer_in(capsule, b"dltensor") + 8).value = 12
    return torch.from_dlpack(capsule)


def on_cpu(tensor):
    """The other way round."""
    if tensor.device.type != NAME:
        return tensor
    memory = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cpu"), memory.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def compute(operator, *arguments, **keywords):
    tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor)]
    may_be_left = tensors[1:] if operator.overloadpacket in (aten.index, aten._index_put_impl_) else []  # the indices
    for each in tensors:
        if each.is_cpu and each.ndim and not any(each is other for other in may_be_left):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {NAME} and cpu.")
    twins = {id(each): on_cpu(each) if each.numel() else torch.empty(each.shape, dtype=each.dtype) for each in tensors}
    given = tree_map_only(torch.Tensor, lambda each: twins[id(each)], (arguments, keywords))
    arguments, keywords = tree_map_only(torch.device, lambda _: torch.device("cpu"), given)
    originals = {id(twins[id(each)]): each for each in tensors}

    def result(twin):
        if (original := originals.get(id(twin))) is None:
            return relabelled(twin)
        if original.shape != twin.shape:  # an `out` that was empty
            original.data = relabelled(twin)
        return original

    with torch.autocast("cpu", enabled=False):
        return tree_map_only(torch.Tensor, result, operator(*arguments, **keywords))


def copy(source, target, non_blocking=False):
    on_cpu(target).copy_(on_cpu(source))
    return target


fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
fallback.fallback(compute, "PrivateUse1")
fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
kernels.impl("_copy_from", copy, "PrivateUse1")
for view in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):  # these only describe the same memory anew
    on_any = lambda *given, view=view: view.default.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *given)  # noqa: E731
    kernels.impl(view.default, on_any, "PrivateUse1")
torch.__future__.set_swap_module_params_on_conversion(True)  # `module.to` keeps its parameters, as it does on a GPU


def deep_copy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    """torch would clone the storage, with an allocator that this device does not have."""
    return memo.setdefault(id(tensor), tensor.clone()) if tensor.device.type == NAME else usual(tensor, memo)


torch.Tensor.__deepcopy__ = deep_copy

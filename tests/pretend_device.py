"""A device that is not there: it computes on the CPU, and refuses to mix its tensors with the CPU's, as a GPU does.

torch cannot unregister a device, so import this only in a process of its own.
"""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import torch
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


def mapped(function, value):
    return type(value)([mapped(function, each) for each in value]) if type(value) in (list, tuple) else function(value)


def compute(operator, *arguments, **keywords):
    """Any operator: the CPU's own, on the same memory."""
    originals, indexes = {}, operator.overloadpacket in (aten.index, aten._index_put_impl_)

    def given(value):
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if value.is_cpu and value.ndim and not (indexes and any(value is index for index in arguments[1])):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {NAME} and cpu.")
        twin = on_cpu(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        originals[id(twin)] = value, twin
        return twin

    def result(twin):
        if id(twin) not in originals:
            return relabelled(twin) if isinstance(twin, torch.Tensor) else twin
        if (original := originals[id(twin)][0]).shape != twin.shape:  # an `out` that was empty
            original.data = relabelled(twin)
        return original

    return mapped(result, operator(*mapped(given, arguments), **{n: mapped(given, v) for n, v in keywords.items()}))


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
torch._has_compatible_shallow_copy_type = lambda *_: True  # `module.to` keeps its parameters, as it does on a GPU


def deep_copy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    """torch would clone the storage, with an allocator that this device does not have."""
    return memo.setdefault(id(tensor), tensor.clone()) if tensor.device.type == NAME else usual(tensor, memo)


def set_data(tensor, value, usual=torch.Tensor.data.__set__):
    """torch lets `.data` move between the CPU and a GPU, but not to a device that it does not know."""
    if tensor.device.type == value.device.type:
        return usual(tensor, value)
    torch._C._swap_tensor_impl(tensor, value.detach().requires_grad_(tensor.requires_grad))


torch.Tensor.__deepcopy__, torch.Tensor.data = deep_copy, property(torch.Tensor.data.__get__, set_data)

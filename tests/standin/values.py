"""Gives values to the kernels that the stand-in skips.

Each operation on a GPU tensor runs twice. torch's CUDA implementation makes its checks, allocations, copies and
waits. Its CPU twin computes the values, which are then written into the result's memory.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from standin import SHADOW_OFFSET, runtime

WITHOUT_VALUES = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_", "record_stream"),
    *("_local_scalar_dense", "is_pinned", "_pin_memory", "unsafe_split_with_sizes", "_unsafe_view"),
    "_record_function_exit",
}
READ_THEIR_RESULT = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "equal", "bincount"}
"""Their CUDA code waits for a kernel and reads its result on the host, so it cannot run here."""
NEED_A_LIBRARY = {
    *("mm", "addmm", "bmm", "baddbmm", "mv", "dot", "addmv", "convolution", "convolution_backward"),
    *("_fft_r2c", "_fft_c2c", "prod"),
}
"""cuBLAS, cuDNN, cuFFT or NVRTC, which the stand-in lacks."""


def install():
    torch.backends.cudnn.enabled = False
    Values().__enter__()
    # Printing turns dispatch modes off, and would read what no kernel wrote.
    usual = torch._tensor_str._str
    torch._tensor_str._str = lambda tensor, **options: (
        f"{usual(tensor.detach().cpu(), **options)} on {tensor.device}" if tensor.is_cuda else usual(tensor, **options)
    )


class Values(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        call = Call(operation, args, kwargs or {})
        if not call.gpus or operation.namespace != "aten":
            return call.run()
        if operation.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # arrives whole under inference mode
            with self:
                return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **call.kwargs)
        if operation.is_view or call.name in WITHOUT_VALUES or torch.Tag.inplace_view in operation.tags:
            return call.run()

        written = call.written()
        copies = {id(tensor): on_host(tensor).clone() for tensor in written}
        expected = call.run_twin(copies)
        result = call.imitate(expected, written) if call.waits() or call.name in NEED_A_LIBRARY else call.run()
        outputs = [(tensor, copies[id(tensor)]) for tensor in written] + [
            (tensor, values)
            for tensor, values in zip(tree_leaves(result), tree_leaves(expected), strict=False)
            if isinstance(tensor, torch.Tensor) and id(tensor) not in copies
            if values is not None and tensor.shape == values.shape
        ]
        call.report_accesses([tensor for tensor, _ in outputs])
        for tensor, values in outputs:
            on_host(tensor).data.copy_(values)
        return result


class Call:
    def __init__(self, operation, args, kwargs):
        self.operation, self.args, self.kwargs = operation, args, kwargs
        self.name, self.inputs = operation.overloadpacket.__name__, tensors_in((args, kwargs))
        places = [getattr(leaf, "device", leaf) for leaf in tree_leaves((args, kwargs))]
        self.gpus = {place for place in places if isinstance(place, torch.device) and place.type == "cuda"}

    def run(self):
        return self.operation(*self.args, **self.kwargs)

    def written(self):
        if self.name == "native_batch_norm":  # its schema does not admit that it updates the running statistics
            return tensors_in(self.args[3:5])
        schema = self.operation._schema.arguments
        given = dict(zip((argument.name for argument in schema), self.args, strict=False)) | self.kwargs
        return tensors_in([given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write])

    def run_twin(self, copies):
        """On the CPU, writing into copies, so that the CUDA implementation still finds its inputs unchanged."""
        args, kwargs = tree_map(lambda value: copies.get(id(value), on_host(value)), (self.args, self.kwargs))
        kwargs.pop("pin_memory", None)
        if self.name in ("_softmax", "_log_softmax") and args[2]:  # only CUDA goes from half to float in one step
            args = args[0].float(), args[1], False
        if self.name.endswith("softmax_backward_data"):
            args = *args[:3], args[0].dtype
        return self.operation(*args, **kwargs)

    def waits(self):
        if self.name in ("index", "index_put_", "index_put", "_index_put_impl_"):
            masked = any(index is not None and index.dtype == torch.bool and index.is_cuda for index in self.args[1])
            return masked and (self.name == "index" or self.args[2].numel() > 1)
        if self.name == "repeat_interleave":
            return self.kwargs.get("output_size") is None
        return self.name in READ_THEIR_RESULT or (self.name == "abs" and self.args[0].is_complex())

    def imitate(self, expected, written):
        """In place of a CUDA implementation that cannot run: its device check, its wait and its allocations."""
        if self.name in NEED_A_LIBRARY and len({tensor.device for tensor in self.inputs if tensor.ndim}) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device in {self.operation}")
        [gpu] = self.gpus
        if self.waits():
            torch.empty((), device=gpu).item()
        if written:
            return written[0]
        return tree_map(
            lambda value: torch.empty_like(value, device=gpu) if torch.is_tensor(value) else value, expected
        )

    def report_accesses(self, outputs):
        if self.name in ("copy_", "_to_copy") and not all(tensor.is_cuda for tensor in self.inputs + outputs):
            return  # the runtime saw the memcpy itself
        takes_only_the_shape = self.name.startswith("new_") or self.name.endswith("_like")
        for writes, tensors in ((False, [] if takes_only_the_shape else self.inputs), (True, outputs)):
            for tensor in tensors:
                if tensor.is_cuda and tensor.numel():
                    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                    stream = torch._C._cuda_getCurrentRawStream(gpu := tensor.device.index)
                    size, name = (last + 1) * tensor.itemsize, str(self.operation).encode()
                    runtime().standin_access(stream, gpu, tensor.data_ptr(), size, writes, name)


def on_host(value):
    """A GPU tensor's memory as a CPU tensor. Any GPU becomes the CPU, and other values stay."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    shadow = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr() + SHADOW_OFFSET, torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=value.dtype).set_(shadow, value.storage_offset(), value.shape, value.stride())


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

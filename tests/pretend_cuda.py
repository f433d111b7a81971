"""Compute on the CPU while pretending that some tensors are on a CUDA card.

A storage is marked when it is made on the card or moved there. Mixing marked and unmarked tensors
raises, as it would on a real card, and all that a real card would wait for is recorded.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _functorch
from torch.nn.utils import clip_grad
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns as CHECKS

CUDA, CPU = torch.device("cuda:0"), torch.device("cpu")
READS = {"item", "tolist", "nonzero", "equal", "unique", "masked_select", "allclose"}
READS |= {"__bool__", "__int__", "__float__", "__index__", "__format__"}
MIXES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
MIXES |= {"expand_as", "view_as", "reshape_as"}
BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def storage(x):
    with DisableTorchFunction():
        while _functorch.is_functorch_wrapped_tensor(x):
            x = _functorch.get_unwrapped(x)
        return x.untyped_storage()


def on_card(x):
    return getattr(storage(x), "on_card", False)


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def marked(tree):
    for x in tensors(tree):
        storage(x).on_card = True
    return tree


def is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class Card(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.syncs, self.uploads = [], []
        self.local = threading.local()

    def move(self, x, to_card, dtype=None, non_blocking=False, **options):
        crosses = on_card(x) != to_card
        if crosses and to_card:
            self.uploads.append(x.shape)
        if crosses and not (non_blocking and to_card and getattr(storage(x), "pinned", False)):
            self.syncs.append("upload" if to_card else "download")
        options["copy"] = crosses or options.get("copy", False)
        result = x.to(dtype or x.dtype, **options)
        return marked(result) if to_card else result

    def to(self, x, *arguments, **options):
        kept = {name: options.pop(name) for name in ("copy", "memory_format") if name in options}
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        like = tensors(arguments)
        to_card = on_card(like[0]) if like else is_cuda(device) if device else on_card(x)
        return self.move(x, to_card, dtype, non_blocking, **kept)

    def attribute(self, function, x):
        name = getattr(function.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and on_card(x):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]
        value = function(x)
        return marked(value) if on_card(x) else value

    def backward(self, function, types, arguments, options):
        """Recomputed layers must see the same devices again. Gradients come without a mark."""
        self.local.is_lenient = True
        try:
            with self:
                return redispatch_function(function, types, arguments, options)
        finally:
            self.local.is_lenient = False

    def check(self, name, inputs):
        host = [x for x in inputs if not on_card(x) and x.ndim]
        if name in ("__getitem__", "__setitem__") and on_card(inputs[0]):
            indices = [x for x in inputs[1:] if not x.is_floating_point()]
            self.syncs += ["index" for x in indices if x.dtype == torch.bool or not on_card(x)]
        elif host and name not in MIXES and not getattr(self.local, "is_lenient", False):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a CUDA tensor to NumPy")
        if name in READS or (name == "copy_" and host):
            self.syncs.append(name)

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        inputs = tensors((arguments, options))
        if any(x.is_meta for x in inputs) or name == "_parse_to":
            return function(*arguments, **options)
        if name == "__get__":
            return self.attribute(function, *arguments)
        if function in BACKWARD:
            result = self.backward(function, types, arguments, options)
            return marked(result) if any(map(on_card, inputs)) else result
        if name == "to":
            return self.to(*arguments, **options)
        if name in ("cpu", "cuda"):
            return self.move(arguments[0], name == "cuda")
        if name == "pin_memory":
            storage(pinned := arguments[0].clone()).pinned = True
            return pinned

        device = options.get("device")
        to_card = is_cuda(device) if device else any(map(on_card, inputs))
        if is_cuda(device):
            if options.get("generator") is not None:
                raise RuntimeError("a CPU generator can't draw on the card")
            options["device"] = CPU
        if to_card and name in ("tensor", "as_tensor", "new_tensor"):
            data = arguments[-1]
            if not (isinstance(data, Tensor) and on_card(data)):
                return self.move(function(*arguments, **options), True)
        if any(map(on_card, inputs)) and not device:
            self.check(name, inputs)
        result = function(*arguments, **options)
        is_in_place = inputs and result is inputs[0]
        return marked(result) if to_card and not is_in_place else result


@contextmanager
def pretend_cuda(capability=(9, 0), free=12 * 2**30, each=2**20):
    """`each` is what a trial on one image seems to take, in bytes."""
    card, submit = Card(), ThreadPoolExecutor.submit

    def submit_on_card(pool, function, *arguments):  # a mode belongs to its thread
        def work():
            with card:
                return function(*arguments)

        return submit(pool, work)

    def grouped(lists):  # the real one is in C++, which sees through the pretence
        return {(lists[0][0].device, lists[0][0].dtype): (lists, [])}

    answers = {
        "get_device_capability": capability,
        "get_device_properties": SimpleNamespace(total_memory=free),
        "mem_get_info": (free, free),
        "memory_allocated": 0,
        "max_memory_allocated": each,
        "max_memory_reserved": each,
        "reset_peak_memory_stats": None,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, return_value=answer))
        stack.enter_context(patch.object(ThreadPoolExecutor, "submit", submit_on_card))
        stack.enter_context(patch("ggl.training.feeding.worker_count", return_value=0))
        stack.enter_context(patch.object(clip_grad, "_group_tensors_by_device_and_dtype", grouped))
        # Recomputing compares devices, and first reads them where the mode is off.
        stack.enter_context(patch.dict(CHECKS, default=lambda x: {"shape": x.shape}))
        with card:
            yield card

"""What the tests of deferred tensors share."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LIMIT = 1024


def randn(*shape, seed=0):
    generator = torch.Generator("cpu").manual_seed(seed + len(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator, device="cpu").to(torch.get_default_device())


class Largest(TorchDispatchMode):
    """Finds the most elements for which an op has allocated memory."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and not (func.is_view or x.is_meta or "lazy_clone" in func.name()):
                self.count = max(self.count, x.untyped_storage().nbytes() // x.itemsize if all(x.stride()) else 0)
        return result

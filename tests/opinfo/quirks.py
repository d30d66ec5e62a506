"""What particular ops leave unspecified, and what is asked of particular ops."""

import re

import torch

UNINITIALISED = {"empty_like", "new_empty", "new_empty_strided"}
RESIZING = {"resize_", "resize_as_"}
UNCHECKED = ("_segment_reduce", "native_batch_norm", "_native_batch_norm", "_batch_norm")
"""Kernels that trust their operands' sizes to agree, and so crash on the experiment's pieces."""
ILL_CONDITIONED = {"svd_lowrank", "pca_lowrank"}
"""Their derivatives divide by gaps between singular values, which magnifies another order of summation."""
CANCELLING = {"cov"}
"""With two samples, the gradient of its float32 weights is 0, as a difference of large terms whose order may vary."""
VECTORS_UP_TO_PHASE = {"svd", "linalg.svd", "linalg.eig", "linalg.eigh", "svd_lowrank", "pca_lowrank"}

_NEVER_GATHER = re.compile(
    r"""(sum|nansum|mean|nanmean|(var|std)(_mean)?|norm|linalg\.(vector_|matrix_)?norm
    |min|max|amin|amax|aminmax|argmin|argmax|any|all|softmax|log_softmax|logsumexp|cumsum|topk
    |matmul|__rmatmul__|mm|bmm|mv|dot|vdot|inner|addmm|addmv|addbmm|baddbmm|tensordot|einsum
    |slice|narrow|narrow_copy|select|cat|split|split_with_sizes|chunk|constant_pad_nd|roll|flip|fliplr|flipud|diff
    |nn\.functional\.(linear|pad|normalize|softmin|kl_div|\w*cross_entropy\w*|(?!multilabel_margin)\w+_loss))(\..*)?""",
    re.VERBOSE,
)


def forbidden_gathers(name, gathered):
    """Those of the aten ops in `gathered` that the op `name` promises to do without.

    Spectral and nuclear norms need an SVD, and the multi-label margin loss pairs every class with every other, so they
    promise nothing. Nor does the chunked linear cross-entropy, which is one opaque kernel.
    """
    if (
        not _NEVER_GATHER.fullmatch(name)
        or ".chunked" in name
        or any("svd" in op or "nuclear" in op for op in gathered)
    ):
        return []
    return gathered


def specified(name, outputs, args, kwargs):
    """Whole `outputs` of the op on `args`, reduced to what all correct answers share."""
    if name in UNINITIALISED:
        return [torch.zeros_like(output) for output in outputs]
    if name in RESIZING:
        return [torch.zeros_like(outputs[0]), outputs[0].flatten()[: args[0].numel()]]
    if name in VECTORS_UP_TO_PHASE:
        return [output.abs() if output.ndim >= args[0].ndim else output for output in outputs]
    if name == "topk" and args[0].ndim:
        return _top(*outputs, *args, **kwargs)
    if name == "kthvalue" and args[0].ndim:
        return _kth(*outputs, *args, **kwargs)
    return outputs


def _kth(values, indices, x, k, dim=-1, keepdim=False):
    """Torch leaves open which of equal values gives the index, but it must point at that value."""
    return [values, x.detach().gather(dim, indices if keepdim else indices.unsqueeze(dim))]


def _top(values, indices, x, k, dim=-1, largest=True, sorted=True):
    """Ties may go to any index, but each index must point at its value, and appear once."""
    picked = x.detach().gather(dim, indices)
    if not sorted:
        values, order = values.sort(dim)
        picked = picked.gather(dim, order)
    return [values, picked, indices.sort(dim).values.diff(dim=dim).eq(0).to(indices.dtype)]

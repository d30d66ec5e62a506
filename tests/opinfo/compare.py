"""Whether two results agree, to the precision that they were computed in."""

import torch
from torch.utils._pytree import tree_leaves

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.complex32: 2e-3}
TOLERANCES |= {torch.float32: 2e-5, torch.complex64: 2e-5}
DOUBLE_TOLERANCE = 1e-9


def tolerance_for(values):
    """The loosest among the dtypes in `values`, since a double may have passed through any of them."""
    dtypes = [value.dtype for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return max((TOLERANCES.get(dtype, DOUBLE_TOLERANCE) for dtype in dtypes), default=DOUBLE_TOLERANCE)


def difference(got, expected, tolerance):
    """How `got` differs, in words, or None. With `tolerance=None`, values are not compared."""
    if type(got) is not type(expected):
        return f"a {type(got).__name__}, not a {type(expected).__name__}"
    if isinstance(expected, float | complex):
        got, expected = (torch.tensor(value, dtype=torch.complex128) for value in (got, expected))
    if not isinstance(expected, torch.Tensor):
        return None if got == expected else f"{got!r}, not {expected!r}"
    for name in ("shape", "dtype", "layout"):
        if getattr(got, name) != getattr(expected, name):
            return f"{name} {getattr(got, name)}, not {getattr(expected, name)}"
    if tolerance is None:
        return None
    got, expected = _comparable(got), _comparable(expected)
    if torch.equal(got, expected):
        return None
    if expected.is_floating_point() or expected.is_complex():
        # Cancellation leaves errors in proportion to the large entries. The cap keeps a huge one from hiding the rest.
        scale = expected.abs().nan_to_num(0, 0, 0).max().clamp(0.05, 100).item()
        close = torch.isclose(got, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    else:
        close = got == expected
    if close.all():
        return None
    at = tuple((~close).nonzero()[0].tolist())
    count = f"{int((~close).sum())} of {close.numel()}"
    return f"{count} values differ, as at {list(at)}: {got[at].item()}, not {expected[at].item()}"


def _comparable(x):
    x = x.detach().to_dense()
    return x.to(torch.complex128) if x.is_complex() else x.double() if x.is_floating_point() else x

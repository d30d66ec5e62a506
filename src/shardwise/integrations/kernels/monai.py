"""This handler runs MONAI's sliding-window inference on a split volume. The ranks take whole windows in turn.

A round has one exchange that brings each rank its windows, and one for each result, which goes back to the volume's
owners. All ranks call the predictor in every round, so one that is under FSDP2 finds its peers.
"""

import sys
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from shardwise._api.kernels.call import KernelCall, has_split_tensor
from shardwise._api.kernels.draws import has_drawn, random_state
from shardwise._api.kernels.table import register_handler
from shardwise._api.kernels.windows import Box, WindowExchange, box_of, overlap
from shardwise._layout import Layout
from shardwise._layout.arranging import in_ranges
from shardwise._ops.random.keys import default_generator
from shardwise._refusal import refusal
from shardwise._split.eager import model_scope
from shardwise._tensor.core import ShardTensor, wrap
from shardwise._tensor.local import piece
from shardwise._tensor.spec import dense_spec

_PARAMETERS = (
    "inputs roi_size sw_batch_size predictor overlap mode sigma_scale padding_mode cval sw_device device progress "
    "roi_weight_map process_fn buffer_steps buffer_dim with_coord args"
)


@register_handler("monai.inferers.utils:sliding_window_inference", _PARAMETERS)
def _sliding_window_inference(call: KernelCall) -> Any:
    if _can_take_whole_windows(call):
        # A function does not show its modules until it calls them.
        is_module = isinstance(call["predictor"], nn.Module)
        with (
            suppress(_NeedsAllWindows),
            nullcontext() if is_module else register_module_forward_pre_hook(_stop_if_training),
        ):
            return _by_whole_windows(call)
    return NotImplemented


class _NeedsAllWindows(Exception):
    """The predictor has reached a layer that must see all windows on all ranks."""


def _stop_if_training(module: nn.Module, _: Any) -> None:
    if module.training and (getattr(module, "track_running_stats", False) or "Dropout" in type(module).__name__):
        raise _NeedsAllWindows


def _can_take_whole_windows(call: KernelCall) -> bool:
    """Return whether ranks can run the predictor on windows of their own.

    In any other call each window stays split, which also gives gradients, random draws and running statistics.
    """
    x, predictor, roi = call["inputs"], call["predictor"], call["roi_size"]
    others = [value for name, value in call.arguments.items() if name != "inputs"]
    if isinstance(module := getattr(predictor, "__self__", predictor), nn.Module):
        others += [*module.parameters(), *module.buffers()]
        if any(part.training for part in module.modules()):
            return False
    return (
        type(x) is ShardTensor
        and not torch.is_grad_enabled()
        and not has_split_tensor(others)
        and x.ndim > 2
        and x.numel() > 0
        and bool(x._spec.layout.splits)
        and (isinstance(roi, int) or len(roi) == x.ndim - 2)
        and (call["device"] is None or torch.device(call["device"]).type == x.device.type)
        and all(call.get(name) is None for name in ("process_fn", "condition"))
    )


class _Blend:
    """This adds up this rank's piece of one of the results, which may have another resolution than the volume."""

    def __init__(self, x: Tensor, layout: Layout, roi: tuple[int, ...], result: Tensor) -> None:
        self.channels = result.shape[1]
        self.scales = [new / old for new, old in zip(result.shape[2:], roi, strict=True)]
        self.window, sizes = result.shape[2:], (int(n * s) for n, s in zip(x.shape[2:], self.scales, strict=True))
        self.shape = shape = (len(x), self.channels, *sizes)
        self.layout = layout.with_splits(s.recut(shape[s.dim], 0, shape[s.dim], s.total) for s in layout.splits)
        self.total = torch.zeros(self.layout.local_shape(shape), dtype=x.dtype, device=x.device)
        self.weights = self.total.new_zeros(len(self.total), 1, *self.total.shape[2:])

    def add(self, result: Tensor, weights: Tensor, taken: list[list[Box]]) -> None:
        taken = [[self._scaled(window) for window in windows] for windows in taken]
        WindowExchange(self.shape, self.layout, taken).add(result.mul_(weights).to(self.total.device), self.total)
        own, weights = box_of(self.shape, self.layout), weights.to(self.total.device)
        for window in (window for windows in taken for window in windows):
            if part := overlap(own, window):
                self.weights[(part[0], slice(1), *part[2:])] += weights[(slice(1), slice(1), *overlap(window, own)[2:])]

    def _scaled(self, window: Box) -> Box:
        box = [slice(int(rows.start * s), int(rows.stop * s)) for rows, s in zip(window[2:], self.scales, strict=True)]
        if [rows.stop - rows.start for rows in box] != list(self.window):
            raise refusal(
                f"sliding_window_inference cannot place a result of size {tuple(self.window)} at {box}. Choose "
                "roi_size and overlap so that the windows' corners are whole numbers at the result's resolution."
            )
        return window[0], slice(0, self.channels), *box

    def result(self) -> Tensor:
        return wrap(self.total.div_(self.weights), dense_spec(self.shape, None, self.total.dtype, self.layout, False))


@torch.compiler.disable
def _by_whole_windows(call: KernelCall) -> Any:
    monai, x = sys.modules["monai.inferers.utils"], call["inputs"]
    roi, overlaps = (
        monai.fall_back_tuple(call["roi_size"], x.shape[2:]),
        monai.ensure_tuple_rep(call["overlap"], x.ndim - 2),
    )
    if not all(0 <= share < 1 for share in overlaps):
        raise ValueError(f"sliding_window_inference needs an overlap from 0 to less than 1, but got {overlaps}.")
    if any(size < n for size, n in zip(x.shape[2:], roi, strict=True)):
        return _padded(call, monai, roi)
    image, device = tuple(x.shape[2:]), call["sw_device"] or x.device
    places = monai.dense_patch_slices(image, roi, monai._get_scan_interval(image, roi, len(roi), overlaps))
    windows = [(slice(i, i + 1), slice(0, x.shape[1]), *place) for i in range(len(x)) for place in places]
    batches = [
        windows[start : start + call["sw_batch_size"]] for start in range(0, len(windows), call["sw_batch_size"])
    ]
    layout = in_ranges(x._spec.layout, x.shape, range(2, x.ndim), whole=[1])
    layout = in_ranges(layout, x.shape, [0])
    ranks, here = layout.mesh.count(layout.split_axes), layout.mesh.index(sorted(layout.split_axes))
    extra = {name: value for name, value in call.arguments.items() if name not in call.kernel.parameters}
    args = [extra.pop(f"args{i}") for i in range(len(extra)) if f"args{i}" in extra]
    local, blends, rounds = piece(x, layout), list[_Blend](), range(0, len(batches), ranks)
    with model_scope(None):  # a model that has been split takes its windows as they are
        importance = call["roi_weight_map"]
        if importance is None:
            importance = monai.compute_importance_map(roi, call["mode"], call["sigma_scale"], device, x.dtype)
        importance = torch.as_tensor(importance).to(device, x.dtype)
        for start in monai.tqdm(rounds) if call["progress"] else rounds:
            taken = [batches[i] if i < len(batches) else [] for i in range(start, start + ranks)]
            own = taken[here] or taken[0]
            batch = local.new_zeros(len(own), x.shape[1], *roi)
            WindowExchange(x.shape, layout, taken).fetch(local, batch)
            coordinates = [[[window[0], slice(None), *window[2:]] for window in own]] * call["with_coord"]
            batch = batch.to(device)
            state = None if blends else random_state(batch.device)
            keys, results = monai._flatten_struct(call["predictor"](batch, *coordinates, *args, **extra))
            if state is not None and (has_split_tensor(results) or has_drawn(batch.device, state)):
                default_generator(batch.device).set_state(state)
                return NotImplemented  # the predictor has turned out to draw random numbers, or to use split tensors
            if has_split_tensor(results):
                raise refusal(
                    "The predictor of sliding_window_inference returned a ShardTensor, but each rank has given it "
                    "windows of its own. Pass a predictor without split weights, or a whole volume."
                )
            results = results[:1] if (call["buffer_steps"] or 0) > 0 else results  # MONAI buffers only the first
            blends = blends or [_Blend(x, layout, roi, result) for result in results]
            weights = importance if importance.ndim > len(roi) else importance[None, None]
            for blend, result in zip(blends, results, strict=True):
                if result.shape[2:] != roi:
                    weights = F.interpolate(weights, result.shape[2:], mode="nearest-exact")
                blend.add(result, weights, taken)
            del batch, results, result
        return monai._pack_struct([blend.result() for blend in blends], keys)


def _padded(call: KernelCall, monai: Any, roi: tuple[int, ...]) -> Any:
    """Pad a volume that is smaller than a window along some dim on both sides, run it, and crop its results."""
    x = call["inputs"]
    missing = [max(n - size, 0) for n, size in zip(roi, x.shape[2:], strict=True)]
    margins = [margin for n in reversed(missing) for margin in (n // 2, n - n // 2)]
    padded = F.pad(x, margins, monai.look_up_option(call["padding_mode"], monai.PytorchPadMode), call["cval"])
    if (found := _by_whole_windows(call.with_arguments(inputs=padded, roi_size=roi))) is NotImplemented:
        return found
    keys, results = monai._flatten_struct(found)

    def cropped(y: Tensor) -> Tensor:
        for dim, n in enumerate(missing, 2):
            zoom = y.shape[dim] / roi[dim - 2]
            y = y[(slice(None),) * dim + (slice(round(n // 2 * zoom), round((n // 2 + x.shape[dim]) * zoom)),)]
        return y

    return monai._pack_struct([cropped(y) for y in results], keys)

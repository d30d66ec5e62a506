"""Ops that only CUDA tensors reach. The fused recurrent cells are spelled out, as torch does on the CPU."""

from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition


def _gates(call: Call, side: str) -> Tensor:
    gates, bias = call[f"{side}_gates"], call[f"{side}_bias"]
    return gates if bias is None else gates + bias


@decomposition("_thnn_fused_lstm_cell", "first")
def lstm_cell(call: Call) -> Any:
    """The last result is the fused backward's workspace."""
    write, keep, news, show = (_gates(call, "input") + _gates(call, "hidden")).chunk(4, 1)
    write, keep, news, show = write.sigmoid(), keep.sigmoid(), news.tanh(), show.sigmoid()
    cell = keep * call["cx"] + write * news
    return show * cell.tanh(), cell, torch.cat([write, keep, news, show], 1).detach()


@decomposition("_thnn_fused_gru_cell", "first")
def gru_cell(call: Call) -> Any:
    given, hidden, old = _gates(call, "input").chunk(3, 1), _gates(call, "hidden").chunk(3, 1), call["hx"]
    reset, keep = (given[0] + hidden[0]).sigmoid(), (given[1] + hidden[1]).sigmoid()
    news = (given[2] + reset * hidden[2]).tanh()
    return news + keep * (old - news), torch.cat([reset, keep, news, old, hidden[2]], 1).detach()


@decomposition("record_stream", "first")
def record_stream(call: Call) -> None:
    """It is the piece's memory that the stream uses."""
    call.x._local.record_stream(call["s"])  # type: ignore[attr-defined]

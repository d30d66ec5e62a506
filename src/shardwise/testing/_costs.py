"""This module measures the memory, work and traffic of one real step, by module, for the report of `check`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardwise._comm.observers import OBSERVERS
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tools.dry_run import LAZY_CLONE
from shardwise._tools.memory_tracker import MemoryTracker
from shardwise._tools.sites import Site, Sites
from shardwise._tools.text import amount, counted, table
from shardwise._tools.trace import Recorder
from shardwise._torch.dispatcher import OpOverload, TorchDispatchMode, tree_leaves

_aten = torch.ops.aten
_FORMULAS = {  # older versions of torch have none for attention on the CPU
    _aten._scaled_dot_product_flash_attention_for_cpu: _aten._scaled_dot_product_flash_attention,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: _aten._scaled_dot_product_flash_attention_backward,
}
NO_MODULE, SYNCED = "(outside modules)", "(synced weights)"
_ROWS = 20
_NO_WORK = ("empty", "_unsafe_view", "resize_", "set_", "_lazy_clone")


class Cost(NamedTuple):
    """This is what a module's own code, or a whole step, costs one rank in forward and backward."""

    memory: int = 0
    """At most this many bytes that it has allocated are in use at one time."""
    work: int = 0
    """This counts the FLOPs of products, convolutions and attention, and one for each element of any other op."""
    sent: int = 0
    """It sends this many bytes, as `trace` counts them."""
    collectives: int = 0
    gathers: int = 0
    """This many of the collectives were gathers that an op needed."""


class Comparison(NamedTuple):
    """This has the cost in one process, and the most that any rank had of each part of it."""

    whole: Cost
    split: Cost


class Measured(NamedTuple):
    """This is what one rank has measured: the cost of a step, and that of each module by name."""

    total: Cost
    modules: dict[str, Cost]


@dataclass(frozen=True, repr=False)
class Report:
    """This has what `check` measured, with even pieces and on the path of real sizes."""

    ranks: int
    total: Comparison
    modules: dict[str, Comparison]
    """This has each module's costs by name, starting with the one whose memory is largest when split."""

    @staticmethod
    def of(whole: Measured, ranks: Sequence[Measured]) -> "Report":
        names = dict.fromkeys(name for _, modules in (whole, *ranks) for name in modules)
        found = {
            name: Comparison(
                whole.modules.get(name, Cost()), _largest_of_each([own.get(name, Cost()) for _, own in ranks])
            )
            for name in names
        }
        modules = dict(sorted(found.items(), key=lambda item: -item[1].split.memory))
        return Report(len(ranks), Comparison(whole.total, _largest_of_each([total for total, _ in ranks])), modules)

    def __repr__(self) -> str:
        shown = [item for i, item in enumerate(self.modules.items()) if i < _ROWS or item[1].split.gathers]
        rows = [["module", "memory", "share", "MFLOP", "share", "sent", "collectives", ""]]
        for name, (whole, split) in [("all", self.total), *shown]:
            memory = amount(split.memory), _share(split.memory, whole.memory)
            work = f"{split.work / 1e6:,.2f}", _share(split.work, whole.work)
            gathers = f"<- {counted(split.gathers, 'GATHER')}" * bool(split.gathers)
            rows.append([name, *memory, *work, amount(split.sent), str(split.collectives), gathers])
        title = f"The most on any of {counted(self.ranks, 'rank')}. Even pieces have a share of {1 / self.ranks:.2f}"
        lines = [f"{title} of one process.", table(rows, right=range(1, 7))]
        if rest := len(self.modules) - len(shown):
            lines.append(f"and {rest} more")
        if any(0 < whole.memory < split.memory or 0 < whole.work < split.work for _, (whole, split) in shown):
            lines.append(
                "A share above 1 is a cost that splitting adds. It matters only if the figure beside it is large."
            )
        return "\n".join(lines)


def _largest_of_each(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(max, zip(*costs, strict=True)))


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.2f}" if whole else "-"


class _CostMeter(TorchDispatchMode):
    """This dispatch mode charges each op's allocations and work to the module that runs it."""

    supports_higher_order_operators = unseen = True

    def __init__(self, sites: Sites) -> None:
        super().__init__()
        self.sites, self.tracker, self.work = sites, MemoryTracker(), Counter[str]()

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        operands, results = _with_memory((args, kwargs)), _with_memory(result)
        older = {id(x.untyped_storage()) for x in operands}
        new = [x for x in results if id(x.untyped_storage()) not in older]
        works = isinstance(op, OpOverload) and does_work(op)
        if not results or not (new or works):
            return result
        module = self.sites.here().module or NO_MODULE
        for x in new:
            if op is LAZY_CLONE:
                self.tracker.add_lazy_clone(x.untyped_storage(), args[0].untyped_storage(), Site(module=module), True)
            elif id(x.untyped_storage()) not in self.tracker.entries:
                self.tracker.add(x.untyped_storage(), Site(module=module), known=True)
        if works and (formula := flop_registry.get(_FORMULAS.get(op.overloadpacket, op.overloadpacket))):
            self.work[module] += formula(*args, **kwargs, out_val=result)
        elif works:
            reads_all = torch.Tag.reduction in op.tags
            self.work[module] += max(x.numel() for x in (*results, *operands[:reads_all]))
        return result


def _with_memory(values: Any) -> list[Tensor]:
    tensors = [x for x in tree_leaves(values) if type(x) in (Tensor, torch.nn.Parameter)]
    return [x for x in tensors if x.layout is torch.strided and not x.is_meta and not x.is_nested]


def measure(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Measured:
    """Run forward and backward eagerly. The inputs and the weights are not counted, but their gradients are."""
    sites = Sites()
    recorder, meter = Recorder(sites), _CostMeter(sites)
    args, kwargs = map_leaves(lambda x, _: x.clone(), (args, kwargs))  # a model may write to its input
    OBSERVERS.append(recorder)
    try:
        with torch.compiler.set_stance("force_eager"), sites.tagging(), meter:
            outputs = [y for y in leaves_of(model(*args, **kwargs)) if y.requires_grad]
            torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
    finally:
        OBSERVERS.remove(recorder)
    sent, collectives, gathers = Counter[str](), Counter[str](), Counter[str]()
    for record in recorder.records:
        if record.kind != "connect":  # only the first step does
            module = SYNCED if record.kind == "bucket" else record.module or NO_MODULE
            sent[module] += record.bytes
            collectives[module] += 1
            gathers[module] += bool(record.gathered_for)
    memory = Counter({site.module: count for site, count in meter.tracker.peak_of_each_site().items()})
    parts = memory, meter.work, sent, collectives, gathers
    modules = {name: Cost(*(part[name] for part in parts)) for counts in parts for name in counts}
    return Measured(Cost(meter.tracker.peak()[1].total(), *(part.total() for part in parts[1:])), modules)


def does_work(op: OpOverload) -> bool:
    """Return whether the op runs a kernel, as views and allocations do not."""
    name = op.overloadpacket.__name__
    return op.namespace in ("aten", "shardwise") and not op.is_view and not any(word in name for word in _NO_WORK)

"""Estimates the memory and traffic that DDP and FSDP2 add to a planned step, or save.

Their own code needs real peers, and does not run.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise._tools.memory_tracker import MemoryTracker
from shardwise._tools.sites import Site
from shardwise._tools.trace import Record

BUCKETS, GATHERED = Site(module="(DDP's buckets)"), Site(module="(FSDP2's gathered weights)")


class Fsdp(NamedTuple):
    """How FSDP2 shards the weights, their gradients and the optimizer's state."""

    ranks: int
    offloads: bool
    """Whether each rank keeps its share on the host."""


class DataParallel:
    """The estimate for one rank's step. `fsdp` is None if the weights are not sharded."""

    def __init__(self, modules: Sequence[nn.Module], tracker: MemoryTracker, fsdp: Fsdp | None) -> None:
        self.modules, self.tracker = modules, tracker
        self.fsdp, self.offloads = fsdp or Fsdp(0, False)
        self.records: list[Record] = []
        self._wrappers: dict[DistributedDataParallel, None] = {}
        self._weights: dict[Tensor, None] = {}
        """The weights that got a gradient."""

    @contextmanager
    def simulating(self) -> Iterator[None]:
        """Bypass the DDP wrappers, and watch the weights' gradients. The caller restores the modules' attributes."""
        with ExitStack() as hooks:
            for module in self.modules:
                if isinstance(module, DistributedDataParallel):
                    self._bypass(module)
                for weight in module.parameters(recurse=False) if self.fsdp else ():
                    if type(weight) is nn.Parameter and weight.requires_grad:
                        hooks.enter_context(weight.register_post_accumulate_grad_hook(self._note_gradient))
            yield

    def _bypass(self, wrapper: DistributedDataParallel) -> None:
        def forward(*args: object, **kwargs: object) -> object:
            self._wrappers[wrapper] = None
            return wrapper.module(*args, **kwargs)

        entry = vars(wrapper).get("forward", forward)  # `split` may have put its own there, which must stay
        vars(wrapper)["forward"] = entry.around(forward) if hasattr(entry, "around") else forward

    def _note_gradient(self, weight: Tensor) -> None:
        self._weights[weight] = None
        self._share_out([weight.grad])

    def _share_out(self, tensors: Iterable[Tensor | None]) -> None:
        for x in tensors:
            is_plain = type(x) is Tensor or type(x) is nn.Parameter
            if x is not None and is_plain and (entry := self.tracker.entries.get(id(x.untyped_storage()))):
                entry.ranks, entry.on_host = self.fsdp or 1, entry.on_host or self.offloads

    def finish(self, optimizer_state: Iterable[Tensor]) -> None:
        """Add the memory and the collectives of DDP and FSDP2, once the step has run."""
        for wrapper in self._wrappers:
            count = sum(weight.nbytes for weight in wrapper.parameters() if weight.requires_grad)
            self.tracker.throughout(BUCKETS, 0 if wrapper.gradient_as_bucket_view else count)
            self._send("all-reduce", count, BUCKETS, True)
        if not self.fsdp:
            return
        used = [module for module in self.modules if any(map(self._was_used, module.parameters(recurse=False)))]
        weights: dict[Tensor, None] = {w: None for module in used for w in module.parameters(recurse=False)}
        self._share_out([*weights, *optimizer_state])
        total, blocks = sum(weight.nbytes for weight in weights), self._blocks(weights)
        # The root's weights stay, with their gradients. A block has both too, and the next one is on its way.
        self.tracker.throughout(GATHERED, 2 * (total - sum(blocks)) + 3 * max(blocks, default=0))
        sent = total - total // self.fsdp
        self._send("all-gather", sent, GATHERED, False)
        if self._weights:
            self._send("all-gather", sum(blocks) - sum(blocks) // self.fsdp, GATHERED, True)
            self._send("reduce-scatter", sent, GATHERED, True)

    def _was_used(self, weight: Tensor) -> bool:
        return type(weight) is nn.Parameter and id(weight.untyped_storage()) in self.tracker.entries

    def _blocks(self, weights: dict[Tensor, None]) -> list[int]:
        """Return the bytes of each item of the outermost ModuleLists, which FSDP2 is assumed to wrap one by one."""
        lists = [module for module in self.modules if isinstance(module, nn.ModuleList)]
        inner = {part for found in lists for item in found for part in item.modules()}
        items = {item for found in lists if found not in inner for item in found}
        return [sum(weight.nbytes for weight in item.parameters() if weight in weights) for item in items]

    def _send(self, kind: str, count: int, site: Site, backward: bool) -> None:
        self.records.append(Record(kind, count, "", 0, site.module, backward, (), ""))

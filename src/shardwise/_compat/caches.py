"""AOTAutograd's and Inductor's caches on disk. Imported on first use, because Inductor loads slowly."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from shardwise._compat.aliasing import inner_tensors
from shardwise._compat.versions import before


class _Ours(list[torch.SymInt]):
    """The symbols of a graph with shardwise."""


_IS_OURS = ContextVar("the graph is ours", default=False)


def cache_our_graphs(
    is_ours: Callable[[torch.fx.GraphModule], bool],
    calls: Collection[Any],
    facts: Callable[[torch.fx.GraphModule, Sequence[Any]], str],
) -> None:
    """PATCH. AOTAutograd's cache refuses our `calls`, and keeps no guard on a symbol that only an inner tensor has.

    `facts(module, inputs)` is all else that the tracing of a graph of ours depends on.
    """
    key_of, check_node, try_load = (
        autograd_cache.autograd_cache_key,
        autograd_cache.check_node_safe,
        AOTAutogradCache.try_load,
    )
    symbols_of, guards_of = AOTAutogradCache._filter_backed_symints, AOTAutogradCache.generate_guards_expression

    @wraps(try_load)
    def load(module: Any, *args: Any, **kwargs: Any) -> Any:
        token = _IS_OURS.set(is_ours(getattr(module, "gm", module)))
        try:
            return try_load(module, *args, **kwargs)
        finally:
            _IS_OURS.reset(token)

    @wraps(key_of)
    def cache_key(module: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not _IS_OURS.get():
            return key_of(module, inputs, *args, **kwargs)
        # Torch hashes a wrapper by its pickle, or by its hints. What is in it is among the facts.
        opened = [inner for x in inputs for inner in (inner_tensors(x) if _is_our_tensor(x) else [x])]
        key, lines = key_of(module, opened, *args, **kwargs)
        return key + hashlib.sha256(facts(getattr(module, "gm", module), inputs).encode()).hexdigest()[:24], lines

    def symbols(inputs: Sequence[Any]) -> list[torch.SymInt]:
        if not _IS_OURS.get():
            return symbols_of(inputs)
        tensors = [
            t for x in inputs if isinstance(x, Tensor) and x.layout is torch.strided for t in (x, *inner_tensors(x))
        ]
        sizes = [n for t in tensors for n in (*t.shape, *t.stride(), t.storage_offset()) if isinstance(n, torch.SymInt)]
        return _Ours([*symbols_of(inputs), *(n for n in sizes if not has_free_unbacked_symbols(n))])

    def guards(info: Any) -> str | None:
        if type(info.forward_symints) is not _Ours or not info.forward_symints:
            return guards_of(info)
        # Torch's own choice leaves out a guard on a symbol that has since been replaced.
        shape_env: Any = info.forward_symints[0].node.shape_env
        own = set[sympy.Symbol]().union(*(n.node.expr.free_symbols for n in info.forward_symints))
        kept = [guard for guard in shape_env.guards if shape_env.replace(guard.expr).free_symbols <= own]
        return shape_env.produce_guards_expression(info.forward_symints, guards=kept)  # type: ignore[no-any-return]

    autograd_cache.autograd_cache_key = cache_key  # type: ignore[assignment]
    autograd_cache.check_node_safe = lambda node: None if node.target in calls else check_node(node)
    for name, patched in (
        ("try_load", load),
        ("_filter_backed_symints", symbols),
        ("generate_guards_expression", guards),
    ):
        setattr(AOTAutogradCache, name, staticmethod(patched))  # type: ignore[arg-type]
    if before("2.16"):
        _cache_our_effects()


def _is_our_tensor(x: Any) -> bool:
    return type(x).__module__.startswith("shardwise")


def _cache_our_effects() -> None:
    """PATCH. Inductor caches no graph with an ordered effect. It may, if all of those are ours."""
    from torch._inductor.codecache import FxGraphCache

    prepare_key, with_effects = FxGraphCache.prepare_key, torch.ops.higher_order.with_effects
    only_ours = ContextVar("only our effects", default=False)

    @wraps(prepare_key)
    def prepared(module: Any, *args: Any, **kwargs: Any) -> Any:
        graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
        effects = [node.args[1] for graph in graphs for node in graph.nodes if node.target is with_effects]
        token = only_ours.set(all(getattr(op, "namespace", None) == "shardwise" for op in effects))
        try:
            return prepare_key(module, *args, **kwargs)
        finally:
            only_ours.reset(token)

    FxGraphCache.prepare_key = staticmethod(prepared)  # type: ignore[method-assign, assignment]
    with_effects.cacheable = only_ours.get  # type: ignore[method-assign, misc]

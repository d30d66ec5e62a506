"""The patches that let AOTAutograd's and Inductor's caches on disk hold graphs with shardwise.

This module is imported on first use, because Inductor loads slowly.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from unittest.mock import patch

import sympy
import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from shardwise._torch.patches import replaces
from shardwise._torch.tensors import inner_tensors

Facts = Callable[[torch.fx.GraphModule, Sequence[Any]], str]
"""From a graph and its inputs, a description of all that its tracing depends on and that torch's key lacks."""


class _Ours(list[torch.SymInt]):
    """The symbols of a graph with shardwise. The type is how `_guards` recognises such a graph."""


class _Caching(NamedTuple):
    calls: Collection[Any]
    facts: Facts


_CACHING: ContextVar[_Caching | None] = ContextVar("how our graph is cached", default=None)


@contextmanager
def caching_our_graph(calls: Collection[Any], facts: Facts) -> Iterator[None]:
    """Let AOTAutograd's cache take the graph that is compiled inside, although it has some of our `calls`.

    The result of `facts(module, inputs)` becomes part of the graph's key.
    """
    token = _CACHING.set(_Caching(calls, facts))
    try:
        yield
    finally:
        _CACHING.reset(token)


@replaces("cache key")
def _key(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (caching := _CACHING.get()) is None:
        return original(*args, **kwargs)
    module, inputs, *rest = args
    # Torch hashes a wrapper by its pickle, or by its hints. What is in it is among the facts.
    opened = [inner for x in inputs for inner in (inner_tensors(x) if _is_our_tensor(x) else [x])]
    allowed = {f"{call.__module__}.{call.__name__}": "" for call in caching.calls}
    allowed |= inductor_config.unsafe_marked_cacheable_functions
    with inductor_config.patch(unsafe_marked_cacheable_functions=allowed):
        key, lines = original(module, opened, *rest, **kwargs)
    facts = caching.facts(getattr(module, "gm", module), inputs)
    return key + hashlib.sha256(facts.encode()).hexdigest()[:24], lines


def _is_our_tensor(x: Any) -> bool:
    return type(x).__module__.startswith("shardwise")


@replaces("cache symbols")
def _symbols(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Add the symbols of subclasses' inner tensors to those on which the cache keeps guards."""
    found = original(*args, **kwargs)
    if _CACHING.get() is None:
        return found
    tensors = [
        t for x in args[0] if isinstance(x, Tensor) and x.layout is torch.strided for t in (x, *inner_tensors(x))
    ]
    sizes = [n for t in tensors for n in (*t.shape, *t.stride(), t.storage_offset()) if isinstance(n, torch.SymInt)]
    return _Ours([*found, *(n for n in sizes if not has_free_unbacked_symbols(n))])


@replaces("cache guards")
def _guards(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the guards on a graph's symbols, including those written in symbols that have since been replaced.

    Backward may be compiled, and its graph stored, long after `caching_our_graph` has ended. So the graph is recognised
    by its symbols.
    """
    given = (getattr(info, "forward_symints", None) for info in (*args, *kwargs.values()))
    symbols = next((found for found in given if type(found) is _Ours), None)
    if not symbols:
        return original(*args, **kwargs)
    shape_env: Any = symbols[0].node.shape_env
    own = set[sympy.Symbol]().union(*(n.node.expr.free_symbols for n in symbols))
    kept = [guard for guard in shape_env.guards if shape_env.replace(guard.expr).free_symbols <= own]
    return shape_env.produce_guards_expression(symbols, guards=kept)


@replaces("key with effects")
def _key_with_effects(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    with_effects = torch.ops.higher_order.with_effects
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    effects = [node.args[1] for graph in graphs for node in graph.nodes if node.target is with_effects]
    if {getattr(op, "namespace", None) for op in effects} != {"shardwise"}:
        return original(module, *args, **kwargs)
    with patch.object(with_effects, "cacheable", lambda: True):
        return original(module, *args, **kwargs)

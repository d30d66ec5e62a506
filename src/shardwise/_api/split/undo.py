"""`unsplit`, which leaves an ordinary model that one process can export, script, copy or pickle."""

from typing import Any

from torch import Tensor, nn

from shardwise._api.split import pipelines
from shardwise._api.split.models import Model, unwrap_function, unwrap_methods
from shardwise._errors import ShardError
from shardwise._runtime.sync import no_sync, unsync
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred, as_ordinary
from shardwise._tensor.local import whole
from shardwise._tensor.nests import leaves_of, map_leaves


def unsplit(model: Model) -> Model:
    """Take `split` and `sync` off a module or a pipeline, in place, and return it. For a function, return the original.

    One rank may call this alone, unless the model has kept ShardTensors as buffers or attributes, which are gathered.
    To go on training, unsplit a `copy.deepcopy` of the model.
    """
    if not callable(model):
        raise ShardError(f"unsplit takes a module, a pipeline or a function, but got a {type(model).__name__}.")
    if pipelines.is_pipeline(model):
        _unsplit_module(nn.ModuleDict(pipelines.modules_of(model)))
        pipelines.restore_class(model)
    elif isinstance(model, nn.Module):
        _unsplit_module(model)
    else:
        return unwrap_function(model)  # type: ignore[return-value]
    return model


def _unsplit_module(model: nn.Module) -> None:
    if names := [name for name, weight in model.named_parameters() if type(weight) is ShardTensor]:
        raise ShardError(
            f"unsplit got a model whose parameters {names[:3]} are ShardTensors, which split has not made. Replace "
            "each with nn.Parameter(weight.full_tensor()) on all ranks first, or load a checkpoint into a new model."
        )
    plain: dict[Tensor, Tensor] = {}

    def made_plain(x: Tensor, _: Any) -> Tensor:
        if x not in plain:  # a tensor that is held twice stays one tensor
            plain[x] = whole(x.detach()) if type(x) is ShardTensor else as_ordinary(x).detach()
        return plain[x]

    for module in model.modules():
        unwrap_methods(module)
        if getattr(vars(module).get("no_sync"), "func", None) is no_sync:  # an accelerator's, in the place of DDP's
            del vars(module)["no_sync"]
        for table in (module._buffers, vars(module)):
            for name, value in list(table.items()):
                if leaves_of(value, ShardTensor | Deferred):
                    table[name] = map_leaves(made_plain, value, None, ShardTensor | Deferred)
    unsync(model)

"""Split a model's parameters."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardwise import collectives
from shardwise._comm.groups import mesh_info_of
from shardwise._refusal import refusal
from shardwise._tensor import ShardTensor
from shardwise._tensor.conversions import redistribute


class Weights:
    """The new parameters of one call of `parallelize_module`, by the identity of the old ones."""

    def __init__(self, device_mesh: DeviceMesh, source: int | None) -> None:
        mesh = mesh_info_of(device_mesh)
        if len(mesh.shape) != 1:
            raise refusal(f"parallelize_module needs a mesh of one dim, not {mesh.shape}. Pass mesh[name].")
        if source is not None and source not in range(mesh.shape[0]):
            raise refusal(f"src_data_rank={source!r} is no rank of this mesh. Use 0 to {mesh.shape[0] - 1}, or None.")
        self.mesh, self.key, self._source = device_mesh, mesh.key, source
        self._new: dict[int, nn.Parameter] = {}

    def split(self, weight: Tensor | None, dim: int) -> None:
        """A tied weight keeps the split that it gets first. Ops move it where they need another."""
        if weight is not None and id(weight) not in self._new:
            part = redistribute(self._common(weight), self.mesh, [Shard(dim)])
            self._new[id(weight)] = nn.Parameter(part, weight.requires_grad)

    def share(self, weight: Tensor | None) -> None:
        """Keep it plain, and equal on all ranks."""
        if weight is not None and not isinstance(weight, ShardTensor):
            weight.data = self._common(weight)

    def replace_in(self, model: nn.Module) -> None:
        for module in model.modules():
            for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if id(old) in self._new:
                    module.register_parameter(name, self._new[id(old)])

    def _common(self, weight: Tensor) -> Tensor:
        value = weight.detach()
        if value.is_meta or isinstance(value, ShardTensor):
            return value
        value = value.to(self.mesh.device_type)
        if self._source is None:
            return value
        return torch.empty_like(value).copy_(collectives.broadcast(value, self._source, self.mesh))

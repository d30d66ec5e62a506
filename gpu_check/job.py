"""A user's script, for torchrun to start: `init` finds the devices and the backend by itself."""

import torch.distributed as dist

import shardwise
from gpu_check.layers import LAYERS
from shardwise._testing.worker import without_tf32

if __name__ == "__main__":
    mesh = shardwise.init(timeout=120)
    without_tf32()
    LAYERS["group norm"](mesh, "float32")
    if dist.get_rank() == 0:
        print(f"{mesh.device_type} with {dist.get_backend_config(mesh.get_group())}")

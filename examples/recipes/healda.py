"""Train PhysicsNeMo's HealDA backbone, with the frames and the observations split over the ranks.

    pip install shardwise nvidia-physicsnemo
    torchrun --standalone --nproc-per-node 2 healda.py

HealDA packs the observations of all pixels into one tensor, and `cu_seqlens` says where each pixel's begin. The model
is unmodified: inside its attention, shardwise moves the observations to the rank that has their pixel. That holds for
VideoHealDA too, which this script leaves out only because it needs earth2grid.
"""

from functools import partial

import torch
import torch.distributed as dist
from physicsnemo.experimental.models import healda
from torch import Tensor, nn

import shardwise

FRAMES, PIXELS, FIELDS, WIDTH, OBSERVATIONS = 4, 12, 3, 64, 150


class Embedding(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1))


class Head(nn.Linear):
    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        return super().forward(hidden).movedim(-1, 1)


torch.manual_seed(0)
device = shardwise.init().device_type
attention = partial(healda.PixelCrossAttention, WIDTH, token_dim=16, n_q_heads=16, n_kv_heads=1, d_head=16)
options = {"temporal_attention": True, "cross_attention": attention, "adaln_zero_init": False}
backbone = healda.VideoDiT(Embedding(FIELDS, WIDTH), Head(WIDTH, FIELDS), WIDTH, num_heads=4, num_layers=2, **options)
tokenizer = healda.ObsTokenizerFiLM(meta_dim=2, out_dim=16, use_fused_mlp=False)
model = shardwise.sync(nn.ModuleList([backbone, tokenizer]).to(device))

# Made-up data: noisy readings of the first field, at random pixels.
truth, places = torch.randn(1, FIELDS, FRAMES, PIXELS), torch.randint(FRAMES * PIXELS, (OBSERVATIONS,))
readings, kinds = truth[0, 0].flatten()[places] + 0.1 * torch.randn(OBSERVATIONS), torch.zeros_like(places)
packed = healda.prepare_obs_context(
    readings, torch.randn(OBSERVATIONS, 2), kinds, kinds, kinds, places, FRAMES * PIXELS
)

background, truth = shardwise.shard([truth + torch.randn_like(truth), truth], dim=2)
observations = shardwise.shard([packed.obs, packed.float_metadata, packed.obs_type, packed.channel], dim=0)
bounds = {"cu_seqlens_k": packed.cu_seqlens_k.to(device), "max_seqlen_k": packed.max_seqlen_k}

optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(3):
    with shardwise.trace() as traffic:
        context = {"tokens": tokenizer(*observations), **bounds}
        analysis = backbone(background, torch.zeros(1, device=device), cross_attn_kwargs=context)
        loss = (analysis - truth).square().mean()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print(f"loss {loss:.4f}, with {len(traffic.records)} collectives a step")

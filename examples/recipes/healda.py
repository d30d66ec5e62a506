"""Train PhysicsNeMo's HealDA backbone, with the frames split over the ranks and each frame's observations beside it.

    pip install shardwise nvidia-physicsnemo
    torchrun --standalone --nproc-per-node 2 healda.py [--unported]

HealDA packs the observations of all pixels into one tensor, and `cu_seqlens` says where each pixel's begin. Its
attention reads them pixel by pixel, which is right on split tensors but slow. `PerRank` runs that layer on each rank's
own pixels instead. It fits VideoHealDA's blocks too, which this script leaves out only because they need earth2grid.
"""

import argparse
from functools import partial

import torch
import torch.distributed as dist
from physicsnemo.experimental.models import healda
from torch import Tensor, nn
from torch.distributed.tensor import Shard

import shardwise

FRAMES, PIXELS, FIELDS, WIDTH, OBSERVATIONS = 4, 12, 3, 64, 150


class PerRank(nn.Module):
    """The port. With a batch of one, the pixels of a rank's frames are one range, and so are their observations."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, hidden: Tensor, tokens: Tensor, cu_seqlens_k: Tensor, max_seqlen_k: int, **_: object) -> Tensor:
        hidden = hidden.redistribute(placements=[Shard(1)], sizes="chunk")
        rank, pixels = hidden.device_mesh.get_local_rank(), hidden.shape[2]
        first, frames = hidden.piece_offsets()[rank], hidden.piece_sizes()[rank]
        own = cu_seqlens_k[first * pixels : (first + frames) * pixels + 1]
        return shardwise.local_map(self.attention)(hidden, tokens, own - own[0], max_seqlen_k)


def split_by_frames(observations: list[Tensor], cu_seqlens: Tensor, x: Tensor) -> list[Tensor]:
    """Each rank gets those of its own frames, however many they are."""
    cuts = torch.tensor([*x.piece_offsets(), FRAMES]) * PIXELS
    return shardwise.shard(observations, dim=0, sizes=cu_seqlens[cuts].diff().tolist())


class Embedding(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1))


class Head(nn.Linear):
    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        return super().forward(hidden).movedim(-1, 1)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--unported", action="store_true", help="run the attention as it comes, for comparison")
args = parser.parse_args()

torch.manual_seed(0)
device = shardwise.init().device_type
attention = partial(healda.PixelCrossAttention, WIDTH, token_dim=16, n_q_heads=16, n_kv_heads=1, d_head=16)
options = {"temporal_attention": True, "cross_attention": attention, "adaln_zero_init": False}
backbone = healda.VideoDiT(Embedding(FIELDS, WIDTH), Head(WIDTH, FIELDS), WIDTH, num_heads=4, num_layers=2, **options)
tokenizer = healda.ObsTokenizerFiLM(meta_dim=2, out_dim=16, use_fused_mlp=False)
for block in () if args.unported else backbone.blocks:
    block.cross_attention = PerRank(block.cross_attention)
model = shardwise.sync(nn.ModuleList([backbone, tokenizer]).to(device))

# Made-up data: noisy readings of the first field, at random pixels.
truth, places = torch.randn(1, FIELDS, FRAMES, PIXELS), torch.randint(FRAMES * PIXELS, (OBSERVATIONS,))
readings, kinds = truth[0, 0].flatten()[places] + 0.1 * torch.randn(OBSERVATIONS), torch.zeros_like(places)
packed = healda.prepare_obs_context(
    readings, torch.randn(OBSERVATIONS, 2), kinds, kinds, kinds, places, FRAMES * PIXELS
)

background, truth = shardwise.shard([truth + torch.randn_like(truth), truth], dim=2)
observations = [packed.obs, packed.float_metadata, packed.obs_type, packed.channel]
observations = split_by_frames(observations, packed.cu_seqlens_k, background)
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

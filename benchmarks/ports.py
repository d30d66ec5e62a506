"""Unmodified models after `split`, beside ports that were written by hand for them: DistVAE and ringmaster.

Both sides do the same job in float32, and every rank starts from the whole input. A decoder ends with the whole result
on every rank, and Llama with the whole loss and the summed gradients. Neither port patches torch, so all share ranks.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise.testing._worker import rank_device
from tests.helpers.ranks import rank_mesh

from .checks import expect
from .comparison import Headlines
from .harness import Ratio, Timings, interleave, start_table, timing_pool, verdict
from .libraries import OWN_TIMEOUT, SHARDWISE
from .stock_models import MODELS, chosen

TARGET, ROUNDS, SECONDS = 0.75, 25, 35.0
LLAMA = MODELS["Llama, 4 layers"]

Step = Callable[[], list[Tensor]]
"""Does the job, and returns what is to be compared with one process."""


def image_vae(pixels: int) -> tuple[nn.Module, Tensor]:
    """Stable Diffusion's, at a quarter of its width."""
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = AutoencoderKL(block_out_channels=(32, 64, 128, 128), layers_per_block=2, **blocks)
    return vae.eval(), torch.randn(1, 4, pixels // 8, pixels // 8)


def video_vae(pixels: int) -> tuple[nn.Module, Tensor]:
    """Wan's, at a quarter of its width, with the latents of 9 frames."""
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(base_dim=24).eval(), torch.randn(1, 16, 3, pixels // 8, pixels // 8)


def llama(tokens: int) -> tuple[nn.Module, Tensor]:
    return LLAMA.build(tokens), LLAMA.input(tokens)


@torch.inference_mode()
def decode(vae: Any, latents: Tensor) -> list[Tensor]:
    pictures = vae.decode(latents).sample
    return [pictures.full_tensor() if isinstance(pictures, shardwise.ShardTensor) else pictures]


def train(model: nn.Module, tokens: Tensor) -> list[Tensor]:
    model.zero_grad()
    (loss := LLAMA.loss(model, tokens)).backward()
    return [loss, *(weight.grad for weight in model.parameters())]


def by_distvae(vae: nn.Module, latents: Tensor) -> Step:
    """It splits by rows. Its tiles change the result, and its blocks of convolutions only save memory."""
    from distvae.vae import parallelize_decoder

    parallelize_decoder(vae, dist.group.WORLD)
    return functools.partial(decode, vae, latents)


def by_ringmaster(model: Any, tokens: Tensor) -> Step:
    """It exchanges heads, since its rings need a GPU's kernels. It leaves the sum of gradients to torch, here DDP."""
    import ringmaster
    from ringmaster.adapters.raw import context_parallel_region

    ranks, heads = dist.get_world_size(), model.config.num_key_value_heads
    config = ringmaster.RingmasterConfig(size=ranks, backend=ringmaster.Backend.ULYSSES)
    runtime = ringmaster.setup(config, num_kv_heads=heads, device_type=rank_device(), inner_attn="sdpa")
    model.set_attn_implementation(runtime.attn_implementation)
    averaged = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def step() -> list[Tensor]:
        model.zero_grad()
        with context_parallel_region({"input_ids": tokens, "labels": tokens}) as piece:
            loss = averaged(**piece, num_items_in_batch=(tokens.numel() - 1) / ranks).loss
        whole = loss.detach() / ranks
        summing = dist.all_reduce(whole, async_op=True)
        loss.backward()
        summing.wait()
        return [whole, *(weight.grad for weight in model.parameters())]

    return step


class Family(NamedTuple):
    library: str
    """The port's module."""
    port: Callable[[nn.Module, Tensor], Step]
    operands: Callable[[int], tuple[nn.Module, Tensor]]
    job: Callable[[nn.Module, Tensor], list[Tensor]]
    dim: int
    unit: str
    sizes: tuple[int, int]
    tiny_size: int


FAMILIES = {
    "Image VAE, beside DistVAE": Family("distvae", by_distvae, image_vae, decode, 2, "pixels", (256, 768), 64),
    "Video VAE, beside DistVAE": Family("distvae", by_distvae, video_vae, decode, 3, "pixels", (96, 256), 32),
    "Llama, beside ringmaster": Family("ringmaster", by_ringmaster, llama, train, 1, "tokens", (1024, 8192), 64),
}


def measure(name: str, size: int, rounds: int) -> Timings:
    """On both ranks: check both sides against one process, and time them."""
    family = FAMILIES[name]

    def operands() -> list[Any]:
        torch.manual_seed(0)
        return [operand.to(rank_device()) for operand in family.operands(size)]

    model, x = operands()
    ours = functools.partial(family.job, shardwise.split(model, family.dim, rank_mesh()), x)
    steps = {SHARDWISE: ours, "the port": family.port(*operands())}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted = family.job(*operands())
        for side, step in steps.items():
            expect(f"results, on the side of {side}", step(), wanted, 1e-3)
    return interleave(steps, rounds, seconds=SECONDS)


def main(quick: bool, models: Sequence[str] = ()) -> Headlines:
    if not (names := chosen(FAMILIES, models)):
        return {}
    header = ["Model", "Size", "shardwise, ms", "Port, ms", "Ratio", "Target"]
    title = "Decoding, and a training step of Llama, on 2 ranks, to a port that was written by hand"
    print_row, ratios = start_table(title, header, [25, 12, 0, 0, 16, 20]), []
    with timing_pool() as pool:
        for name in names:
            for size in (FAMILIES[name].tiny_size,) if quick else FAMILIES[name].sizes:
                timings = Timings.of_slowest(pool.run(measure, name, size, 2 if quick else ROUNDS, timeout=OWN_TIMEOUT))
                ratios.append(timings.ratio(*timings.seconds))
                times = (f"{timings.milliseconds(side):,.0f}" for side in timings.seconds)
                judged = "" if quick else verdict(ratios[-1], 1)
                print_row([name, f"{size:,} {FAMILIES[name].unit}", *times, ratios[-1], judged])
    mean, is_judged = Ratio.mean(ratios), not quick and len(names) == len(FAMILIES)
    print_row(["Geometric mean", "", "", "", mean, verdict(mean, TARGET) if is_judged else ""])
    return {"VAEs and Llama, to ports written by hand": {SHARDWISE: mean}}

"""Run a pretrained vision model on one large photograph, split over ranks, and compare it with one process.

    pip install transformers torchvision pillow scikit-image
    torchrun --standalone --nproc-per-node 2 examples/pretrained.py [MODEL] [--image FILE] [--size PIXELS]
        [--autocast] [--compile]

Each rank holds a band of the image's rows, and the model is unmodified. The exit status is 1 if the results differ.
Where a rounding error flips a ReLU or a maximum, float32 gradients can differ by a percent, in one process too.
`--dtype float64` tells that from a fault.

In bfloat16, rounding alone changes gradients by several percent. So with `--autocast`, one process runs both with and
without it. Each tensor of the split run may then be 3 times as far from the float32 result as one process's is.
Distances are then L1 norms, since the rounding of a few large elements would swamp an L2 norm.
"""

import argparse
import inspect
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.resources import files
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from PIL import Image, ImageOps

import shardwise

TOLERANCES = {"float32": 1e-3, "float64": 1e-9}
AUTOCAST_FACTOR = 3
ACTIVATIONS = "output", "image gradient"


def split_run(args: argparse.Namespace) -> tuple[dict[str, np.ndarray], list[int]]:
    model, image = load(args)
    model = shardwise.split(model, dim=2)
    # The model would split a whole image too, but each rank would then keep all of it, and of its gradient.
    image = shardwise.shard(image, dim=2).clone()
    if args.compile:
        model.compile(backend=args.compile, fullgraph=True)
    results = forward_and_backward(model, image, args.autocast)
    peaks = [0] * dist.get_world_size()
    dist.all_gather_object(peaks, peak_memory(args.device))
    return {name: shardwise.full(x).numpy(force=True) for name, x in results.items()}, peaks


def plain_run(args: argparse.Namespace, autocast: bool) -> tuple[dict[str, np.ndarray], int]:
    model, image = load(args)
    results = forward_and_backward(model, image.to(args.device), autocast)
    peak = peak_memory(args.device)
    return {name: x.numpy(force=True) for name, x in results.items()}, peak


def forward_and_backward(model: torch.nn.Module, image: torch.Tensor, autocast: bool) -> dict[str, torch.Tensor]:
    """The same code for a split image and a plain one."""
    # ViT and its relatives take only the size that they were trained at, unless they are told otherwise.
    must_be_told = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    options = {"interpolate_pos_encoding": True} if must_be_told else {}
    with torch.autocast(image.device.type, torch.bfloat16, enabled=autocast):
        output = model(image.requires_grad_(), **options).last_hidden_state.to(image.dtype)
    output.square().mean().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"output": output.detach(), "image gradient": image.grad, **gradients}


def load(args: argparse.Namespace) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model on its device, and the image on the CPU, normalised as the model expects."""
    # TF32 rounds to 10 bits, which would drown the comparison.
    torch.backends.cudnn.allow_tf32 = False
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        image = read_image(args.image or files("skimage.data") / "astronaut.png", args.size)
        model = transformers.AutoModel.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
        if model.main_input_name != "pixel_values":
            raise ValueError(f"it takes {model.main_input_name}. Name a vision model, such as facebook/dinov2-small.")
        processor = transformers.AutoImageProcessor.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot run {args.model} on {args.image or 'the sample image'}: {error}")
    image = (image - torch.tensor(processor.image_mean)) / torch.tensor(processor.image_std)
    return model.eval().to(args.device), image.permute(2, 0, 1)[None].contiguous().to(model.dtype)


def read_image(path: Path, size: int) -> torch.Tensor:
    """Upright, as (height, width, 3) from 0 to 1, with `size` pixels along its shorter side."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed value for white. Save it with 8 or 16 bits.")
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return torch.from_numpy(np.array(ImageOps.cover(image.convert("RGB"), (size, size)))) / 255


def peak_memory(device: str) -> int:
    """In MiB: of tensors on a GPU, and on the CPU of the whole process, with Python and its libraries."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() >> 20
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) >> 10


def relative_errors(got: dict[str, np.ndarray], want: dict[str, np.ndarray], order: int = 2) -> dict[str, float]:
    """For each tensor, the norm of the difference over the norm of one process's result."""
    norms = {name: np.linalg.norm(x.ravel(), order) for name, x in want.items()}
    # Some gradients, such as that of attention's key bias, are zero but for rounding, so their norms have a floor.
    floor = np.median([norm for name, norm in norms.items() if name not in ACTIVATIONS]) / 100
    scales = {name: norm if name in ACTIVATIONS else max(norm, floor) for name, norm in norms.items()}
    return {name: np.linalg.norm((got[name] - x).ravel(), order) / scales[name] for name, x in want.items()}


def autocast_tolerances(rounded: dict[str, np.ndarray], want: dict[str, np.ndarray]) -> dict[str, float]:
    """From one process's results with autocast and without. A weight that was lucky gets the median weight's error."""
    own = relative_errors(rounded, want, order=1)
    median = np.median([error for name, error in own.items() if name not in ACTIVATIONS])
    return {
        name: AUTOCAST_FACTOR * (error if name in ACTIVATIONS else max(error, median)) for name, error in own.items()
    }


def matches(errors: dict[str, float], tolerances: dict[str, float]) -> bool:
    """Prints the errors of the output, the image's gradient, and the weight that is nearest to its tolerance."""
    weights = [name for name in errors if name not in ACTIVATIONS]
    worst = weights[np.argmax([errors[name] / tolerances[name] for name in weights])]
    for label, name in (*zip(ACTIVATIONS, ACTIVATIONS), ("weight gradients", worst)):
        print(f"relative error, {label}: {errors[name]:.1e}, where {tolerances[name]:.1e} is allowed")
    return all(error <= tolerances[name] for name, error in errors.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="facebook/dinov2-small", help="a Transformers name, or a folder")
    parser.add_argument("--image", type=Path, help="by default scikit-image's photograph of an astronaut")
    parser.add_argument("--size", type=int, default=1024, help="of the image's shorter side, by default 1024")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default cuda, if there is a GPU")
    parser.add_argument("--dtype", choices=list(TOLERANCES), default="float32")
    parser.add_argument("--autocast", action="store_true", help="run forward under bfloat16 autocast")
    parser.add_argument(
        "--compile",
        nargs="?",
        const="inductor",
        metavar="BACKEND",
        help="compile the split model into one graph, by default with Inductor; one process stays eager",
    )
    args = parser.parse_args()
    if args.autocast and args.dtype != "float32":
        parser.error("--autocast needs --dtype float32, since autocast leaves float64 as it is")

    args.device = shardwise.init(device_type=args.device).device_type
    got, peaks = split_run(args)
    if dist.get_rank() != 0:
        return
    # In a new process, so that neither run's memory counts towards the other's peak.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        want, peak = process.submit(plain_run, args, args.autocast).result()
        tolerances, within = dict.fromkeys(want, TOLERANCES[args.dtype]), f"{TOLERANCES[args.dtype]:.0e}"
        if args.autocast:
            rounded, (want, _) = want, process.submit(plain_run, args, False).result()
            tolerances, within = autocast_tolerances(rounded, want), f"{AUTOCAST_FACTOR} times its own rounding error"

    height, width = want["image gradient"].shape[2:]
    how = args.dtype + " with bfloat16 autocast" * args.autocast + f", compiled by {args.compile}," * bool(args.compile)
    print(f"{args.model}, {height} x {width} pixels, {how} on {args.device}, torch {torch.__version__}")
    print(f"peak memory, one process: {peak} MiB")
    for rank, own in enumerate(peaks):
        print(f"peak memory, rank {rank}: {own} MiB ({own / peak:.0%})")
    if not matches(relative_errors(got, want, order=1 if args.autocast else 2), tolerances):
        sys.exit(f"The split run differs from one process by more than {within}. See --help on rounding.")
    print(f"The split run matches one process within {within}.")


if __name__ == "__main__":
    main()

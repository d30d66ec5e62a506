"""Segment 3-D volumes with MONAI's U-Net under Lightning. Each rank has a slab of every volume.

    pip install "shardwise[lightning]" monai
    torchrun --standalone --nproc-per-node 2 segmentation.py [--ranks N]

The volumes are made up, and differ in size. Replace `volumes` with your files and MONAI's LoadImaged.
"""

import argparse
import os

import lightning
import numpy as np
import torch
from monai import data, losses, networks, transforms
from torchmetrics.classification import BinaryJaccardIndex

import shardwise
from shardwise.integrations.lightning import SplitStrategy


class Segmentation(lightning.LightningModule):
    """It knows nothing of ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.net = networks.nets.UNet(3, 1, 1, channels=(8, 16, 32), strides=(2, 2), num_res_units=1)
        self.loss, self.overlap = losses.DiceCELoss(sigmoid=True), BinaryJaccardIndex()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.loss(self.net(batch["image"]), batch["label"])

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        logits = self.net(batch["image"])
        self.overlap.update((logits > 0).long(), batch["label"].long())
        self.log_dict({"loss": self.loss(logits, batch["label"]), "overlap": self.overlap}, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)


def volumes(count: int, seed: int) -> list[dict[str, np.ndarray]]:
    draw = np.random.RandomState(seed)
    made = [
        data.create_test_image_3d(
            48 + 8 * (i % 3), 32, 32, rad_max=10, num_seg_classes=1, noise_max=0.5, random_state=draw
        )
        for i in range(count)
    ]
    return [{"image": image[None], "label": label[None].astype("float32")} for image, label in made]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, help="that share a volume; by default all")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    lightning.seed_everything(0)
    augment = transforms.Compose([transforms.RandFlipd(["image", "label"], prob=0.5, spatial_axis=0)])
    train = shardwise.DataLoader(data.Dataset(volumes(8, 0), augment), dim=2, shuffle=True, num_workers=1)
    test = shardwise.DataLoader(volumes(2, 1), dim=2)

    world, per_node = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    trainer = lightning.Trainer(
        strategy=SplitStrategy(dim=2, ranks=args.ranks),
        devices=per_node,
        num_nodes=world // per_node,
        max_epochs=args.epochs,
        logger=False,
    )
    trainer.fit(Segmentation(), train, test)
    trainer.print("loss {loss:.4f}, intersection over union {overlap:.2f}".format(**trainer.callback_metrics))


if __name__ == "__main__":
    main()

"""Scripts for torchrun in which a trainer makes the process groups. Each is compared with a plain loop."""

import copy
import os
import tempfile
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

import shardwise
from gpu_check.parallel import LEARNING_RATE, compare_updates, convolutions, images, loss_of, state_of, train

STEPS = 3


def with_lightning() -> None:
    """Lightning's group has NCCL alone, yet `predict` moves its results to the CPU, where they are gathered."""
    import lightning

    from shardwise.integrations.lightning import SplitStrategy

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = convolutions()

        def training_step(self, x: Tensor) -> Tensor:
            assert isinstance(x, shardwise.ShardTensor), "the batch is not split"
            return loss_of(self.net, x)

        def predict_step(self, x: Tensor) -> Tensor:
            return self.net(x)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), LEARNING_RATE)

    module, plain, batch, devices = Module(), convolutions(), images(2), int(os.environ["LOCAL_WORLD_SIZE"])
    start, loader = state_of(plain), torch.utils.data.DataLoader(list(batch), batch_size=len(batch))  # type: ignore[arg-type, var-annotated]
    trainer = lightning.Trainer(
        strategy=SplitStrategy(dim=2),
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        max_epochs=STEPS,
        barebones=True,
    )
    trainer.fit(module, loader)
    (predicted,) = trainer.predict(module, loader)
    train(plain, [batch] * STEPS)
    assert_close(shardwise.full(predicted).numpy(), plain(batch).detach().numpy(), atol=1e-4, rtol=1e-4)
    compare_updates(start, state_of(module.net), state_of(plain))


def with_transformers() -> None:
    """The Trainer runs on accelerate, whose group has NCCL alone."""
    from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

    from shardwise.integrations.transformers import SplitTrainer

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    plain, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=99, **sizes)), torch.randint(99, (2, 101))
    start, model, seen = state_of(plain), copy.deepcopy(plain), list[Any]()
    model.lm_head.register_forward_pre_hook(lambda _, args: seen.append(type(args[0])))
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=len(tokens),
            max_steps=STEPS,
            optim="sgd",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        SplitTrainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens]).train()
    train(plain, [tokens] * STEPS, lambda model, ids: model(ids, labels=ids).loss)
    assert seen == [shardwise.ShardTensor] * STEPS, "the tokens are not split"
    compare_updates(start, state_of(model), state_of(plain))

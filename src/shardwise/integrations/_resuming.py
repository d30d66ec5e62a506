"""Making Lightning's training loaders go on where a checkpoint left them.

Lightning starts to iterate before it tells a sampler the epoch. It loads a loader's state only in the middle of an
epoch. And that state counts the batches that it had fetched, which for a stream is one more than it had trained on.
"""

from collections.abc import Mapping
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch import Callback

from shardwise._io.loader.loader import DataLoader


class ResumeLoaders(Callback):
    """Puts the loaders in place when training starts. `saved` is the checkpoint's state of the fit loop."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._states = saved["state_dict"].get("combined_loader", [])
        self._progress = saved["epoch_loop.batch_progress"]

    def start(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        if loop.restarted_on_epoch_end and self._progress["is_last_batch"]:
            # With max_steps, Lightning would enter the finished epoch again, and give it the next one's first batch.
            loop._restarting = loop.epoch_loop.restarting = False
            loop.reset()
        loop.setup_data()  # the loaders may be due to be made anew
        loaders = loop._combined_loader.flattened
        for loader in loaders:
            _set_sampler_epoch(loader, loop.epoch_progress.current.processed)
        # Another iterable may not be able to give its first batch twice.
        if any(isinstance(loader, DataLoader) or hasattr(loader, "sampler") for loader in loaders):
            self._place(loop)
            iter(loop._data_fetcher)
            trainer.callbacks.append(self)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """If the resumed epoch had no batch left, Lightning drops the iterator, and with it what it had fetched."""
        loop = trainer.fit_loop
        is_untrained = loop.epoch_loop.batch_progress.total.processed == self._progress["total"]["processed"]
        if is_untrained and not loop.is_resuming:
            self._place(loop)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]

    def _place(self, loop: Any) -> None:
        counts = self._progress["current"]
        fetched_ahead = counts["ready"] - counts["processed"] + (loop._data_fetcher.length is None)
        stateful = [loader for loader in loop._combined_loader.flattened if isinstance(loader, _Stateful)]
        for loader, state in zip(stateful, self._states) if len(stateful) == len(self._states) else ():
            if isinstance(loader, DataLoader):
                loader.load_state_dict(state)
                if loop.restarting and not self._progress["is_last_batch"]:
                    loader._step_back(fetched_ahead)
                else:
                    loader._end_epoch()
            elif loop.restarting:
                loader.load_state_dict(state)

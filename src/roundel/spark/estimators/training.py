"""One rank's part in a fit, but for the framework's loop."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from roundel import objects
from roundel.runtime import state
from roundel.runtime.gpu.devices import accessible_gpus
from roundel.runtime.kernel_files import ROOT
from roundel.runtime.rendezvous.identity import host_name
from roundel.spark.estimators import checkpoints
from roundel.spark.estimators.checkpoints import Checkpoint
from roundel.spark.estimators.columns import Array
from roundel.spark.estimators.dataset import Dataset
from roundel.spark.estimators.feed import Batch, Feed, Reading
from roundel.spark.estimators.framework import Framework, Parcel, Settings, Signature
from roundel.spark.tasks import get_available_devices


@dataclass(frozen=True)
class Plan:
    """What the driver sends to every rank."""

    framework: Framework
    settings: Settings
    signature: Signature
    seed: int
    train_data: Dataset
    validation_data: Dataset | None
    checkpoint: Checkpoint | None


class Training:
    def __init__(self, plan: Plan) -> None:
        self.settings = settings = plan.settings
        self.signature, self.checkpoint = plan.signature, plan.checkpoint
        self.epochs = [] if plan.checkpoint is None else list(plan.checkpoint.epochs)
        self.is_root = state.rank() == 0
        self._optimizer_class = checkpoints.class_name(settings.optimizer)
        place = state.rank(), state.size()
        plain = Reading(
            settings.val_batch_size or settings.batch_size,
            keep_all=settings.inmemory_cache_all,
            weight_column=settings.sample_weight_col,
            transformation=settings.transformation_fn,
        )
        reading = replace(
            plain,
            batch_size=settings.batch_size,
            steps=settings.train_steps_per_epoch,
            seed=plan.seed if settings.shuffle else None,
            window_rows=settings.shuffle_buffer_size,
        )
        self.feed = Feed(plan.train_data, reading, *place)
        self.validation_feed: Feed | None = None
        if plan.validation_data is not None:
            self.validation_feed = feed = Feed(plan.validation_data, plain, *place)
            feed.steps = min(feed.steps, settings.validation_steps_per_epoch or feed.steps)

    def framework_seed(self, epoch: int) -> int | None:
        """It differs by rank, so that dropout's masks do."""
        if (seed := self.settings.random_seed) is None:
            return None
        return int(np.random.default_rng([seed, state.rank(), epoch]).integers(1 << 30))

    def inputs(self, batch: Batch) -> list[Array]:
        return self.signature.inputs([batch.values[name] for name in self.settings.feature_cols])

    def labels(self, batch: Batch) -> list[Array]:
        return [batch.values[name] for name in self.settings.label_cols]

    def weights(self, batch: Batch) -> Array | None:
        name = self.settings.sample_weight_col
        return None if name is None else batch.values[name].reshape(batch.rows)

    def finish_epoch(
        self,
        record: dict[str, Any],
        snapshot: Callable[[], tuple[Any, Any]],
        best: tuple[Any, float] | None = None,
    ) -> None:
        """`snapshot` returns the weights and the optimizer's state."""
        self.epochs.append(record)
        settings = self.settings
        if self.is_root and settings.store.saving_runs():
            columns = settings.feature_cols, settings.label_cols
            checkpoint = Checkpoint(*columns, self._optimizer_class, self.epochs, *snapshot(), best)
            checkpoints.write(settings.store, settings.run_id, checkpoint)


def mean_over_ranks(means: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """From means over this rank's rows to those over all rows, the same on every rank."""
    by_rank, counts = zip(*objects.allgather_object((means, rows), "estimator.means"), strict=True)
    return {
        name: np.average([each[name] for each in by_rank], axis=0, weights=counts).tolist()
        for name in means
    }


def work(parcel: Parcel, use_gpu: bool) -> tuple[Any, list[dict[str, Any]]] | None:
    """What each rank runs. Rank 0 returns the weights, and each epoch's record."""
    state.init()
    _keep_one_gpu(use_gpu)
    plan: Plan = parcel.open()
    training = Training(plan)
    weights = plan.framework.train(training)
    state.shutdown()
    return (weights, training.epochs) if training.is_root else None


def _keep_one_gpu(use_gpu: bool) -> None:
    """Before the framework is imported, so that all of them see only this rank's."""
    if not use_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    present = ",".join(map(str, range(len(accessible_gpus(ROOT)))))
    visible = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", present).split(",") if gpu]
    given = get_available_devices()[:1]
    # As in PySpark's own distributor, an address counts among the GPUs that the executor sees,
    # unless it cannot. A host's ranks decide that together, or two might arrive at one GPU.
    by_address = {str(index): gpu for index, gpu in enumerate(visible)}
    votes = objects.allgather_object((host_name(), by_address.keys() >= {*given}), "estimator.gpus")
    are_indices = (host_name(), False) not in votes
    if given and len(visible) != 1:  # A single one is the task's, whatever Spark calls it.
        os.environ["CUDA_VISIBLE_DEVICES"] = by_address[given[0]] if are_indices else given[0]
    elif visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[state.local_rank() % len(visible)]
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Leaves room for NCCL.

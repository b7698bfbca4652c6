"""Whole training runs reach the weights of one process, with the same bits every time."""

import contextlib
import random
import time

import pytest
import torch
from one_process import (
    NOT_WAITING,
    SMALL_BUCKETS,
    World,
    batch,
    check,
    losses,
    mlp,
    reinitialized,
    routed,
    sgd,
    train,
)
from torch import nn

import roundel.torch as hvd


def convolutional(world, pause_seed=None):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(16, 3)
    ).to(memory_format=torch.channels_last)
    optimizer = world.wrap(sgd(model.parameters()), model)
    dice = random.Random(f"{pause_seed} {hvd.rank()}")

    def pause(*_):
        if pause_seed is not None and dice.random() < 0.3:
            time.sleep(dice.random() * 0.004)

    def loss_of(rank):
        images = batch(rank, step, width=72, dtype=torch.float32).view(3, 2, 6, 6)
        return nn.functional.cross_entropy(model(images), torch.arange(3))

    for parameter in model.parameters():
        parameter.register_hook(pause)
    for step in range(8):  # noqa: B007 (read by loss_of)
        optimizer.zero_grad()
        world.backward(loss_of)
        pause()
        optimizer.step()
        pause()
    return model


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_ranks_reach_one_process_weights_and_reruns_the_same_bits(job, size):
    runs = [(None, None), (SMALL_BUCKETS, 1), (SMALL_BUCKETS, 2), (NOT_WAITING, 3)]
    results = {
        check(job(size), convolutional, 1e-5, environment, pause_seed=seed)
        for environment, seed in runs
    }
    assert len(results) == 1


class SeenByCompressor:
    """A compressor is handed each gradient as its reduction starts."""

    def __init__(self):
        self.shapes = []

    def compress(self, tensor):
        self.shapes.append(tuple(tensor.shape))
        return tensor, None

    def decompress(self, tensor, _context):
        return tensor


def started_before_first_layer(environment):
    with reinitialized(environment):
        model, seen, started = mlp(), SeenByCompressor(), []
        optimizer = World().wrap(sgd(model.parameters()), model, compression=seen)
        model[0].bias.register_hook(lambda _: started.extend(seen.shapes))
        train(World(), model, optimizer, steps=range(1))
    return started


@pytest.mark.parametrize("environment", [SMALL_BUCKETS, NOT_WAITING], ids=["waiting", "not"])
def test_reduction_starts_before_backward_ends(job, environment):
    for started in job(2).run(started_before_first_layer, environment):
        assert {(2,), (2, 8), (8, 8)} <= set(started)


def across_generations(world):
    model = mlp()
    optimizer = world.wrap(sgd(model.parameters()), model)
    train(world, model, optimizer, range(2))
    if not world.distributed:
        return train(world, model, optimizer, range(2, 6))
    with reinitialized(SMALL_BUCKETS):
        train(world, model, optimizer, range(2, 4))
    return train(world, model, optimizer, range(4, 6))


def test_an_optimizer_survives_shutdown_and_init(job):
    check(job(2), across_generations)


def idle_in_a_new_generation(world):
    model = mlp()
    optimizer = world.wrap(sgd(model.parameters()), model)
    train(world, model, optimizer, range(1))
    optimizer.zero_grad()
    # The limit turns a rank that does not answer into an error.
    environment = {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "20"}
    with reinitialized(environment if world.distributed else None):
        world.backward(losses(model, 1, skip=[1]))
        if world.distributed:
            hvd.barrier()
        optimizer.step()
    return model


def test_a_surviving_optimizer_answers_before_its_rank_has_used_it(job):
    check(job(2), idle_in_a_new_generation)


def random_program(world, seed, synchronized):
    """Each rank runs a random number of passes over random parts, and then all clip."""
    dice = random.Random(seed)
    trunk, heads = mlp(widths=(4, 4, 4)), [mlp(number) for number in range(3)]
    routes = [None, *(nn.Sequential(trunk, head) for head in heads)]
    options = {
        "op": dice.choice([hvd.Average, hvd.Sum]),
        "backward_passes_per_step": dice.randint(1, 3) if synchronized else 1,
    }
    optimizers = [
        world.wrap(sgd(part.parameters()), part, **options)
        for part in (nn.ModuleList([trunk, heads[0]]), nn.ModuleList(heads[1:]))
    ]
    everything = nn.ModuleList([trunk, *heads])
    for step in range(6):
        for holder in dice.choice([optimizers, [everything]]):
            holder.zero_grad(set_to_none=dice.random() < 0.5)
        for number in range(dice.randint(0, 4)):
            world.backward(routed(dice.choices(routes, k=world.size), step, number))
        for optimizer in optimizers if synchronized else ():
            world.synchronize(optimizer)
        nn.utils.clip_grad_norm_(everything.parameters(), 0.5)
        for optimizer in optimizers:
            with world.skip_synchronize(optimizer) if synchronized else contextlib.nullcontext():
                optimizer.step()
    return everything


@pytest.mark.parametrize(
    ("environment", "synchronized"),
    [(SMALL_BUCKETS, False), (SMALL_BUCKETS, True), (NOT_WAITING, True)],
    ids=["plain", "synchronized", "not-waiting"],
)
@pytest.mark.parametrize("seed", range(8))
def test_random_programs(job, seed, environment, synchronized):
    check(job(3), random_program, environment=environment, seed=seed, synchronized=synchronized)

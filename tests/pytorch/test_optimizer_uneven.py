"""Ranks that do different things get the result of one process, or an error that names the fix."""

import time

import pytest
import torch
from one_process import (
    NOT_WAITING,
    SMALL_BUCKETS,
    World,
    batch,
    bits,
    both_ops,
    check,
    every_mode,
    losses,
    mlp,
    reinitialized,
    routed,
    sgd,
    train,
)
from torch import nn

import roundel.torch as hvd
from roundel.errors import MismatchError


def clip(model):
    """Through `.data`, as old programs do, which leaves no trace on the tensor."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.clamp_(-0.05, 0.05)


def different_heads(world, optimizer_each):
    heads = nn.ModuleList(mlp(seed) for seed in range(4))
    parts = list(heads) if optimizer_each else [heads]
    optimizers = [world.wrap(sgd(part.parameters()), part) for part in parts]
    for step in range(3):
        heads.zero_grad()
        world.backward(routed([heads[step], heads[(step + 1) % 3]], step))
        for optimizer in optimizers:
            optimizer.step()
        assert all(parameter.grad is None for parameter in heads[3].parameters())
    return heads


@every_mode
@pytest.mark.parametrize("optimizer_each", [False, True])
def test_ranks_use_different_parts(job, optimizer_each, environment):
    check(job(2), different_heads, environment=environment, optimizer_each=optimizer_each)


def skipping(world, op, idiom):
    model = mlp()
    optimizer = world.wrap(sgd(model.parameters()), model, op=op)
    for step, skip in enumerate([(), (0,), (1, 2), (0, 1, 2), (2,)]):
        busy = bool(set(world.ranks) - set(skip))
        if busy or idiom != "stale" or len(skip) == world.size:
            optimizer.zero_grad()
        world.backward(losses(model, step, skip=skip))
        if idiom == "synchronize" and busy:
            world.synchronize(optimizer)
            clip(model)
            with world.skip_synchronize(optimizer):
                optimizer.step()
            continue
        if busy:
            clip(model)
        if idiom == "log" and world.distributed:
            assert hvd.allreduce(torch.ones(()), name="loss") == 1
        optimizer.step()
    return model


@both_ops
@pytest.mark.parametrize("idiom", ["plain", "stale", "log", "synchronize"])
def test_a_rank_that_skips_backward_gets_the_clipped_gradients(job, op, idiom):
    check(job(3), skipping, environment=SMALL_BUCKETS, op=op, idiom=idiom)


def uneven_passes(world, op, clipped):
    model = mlp()
    optimizer = world.wrap(sgd(model.parameters()), op=op)
    for step in range(2):
        optimizer.zero_grad()
        for number in range(world.size):
            world.backward(losses(model, step, number, skip=range(number)))
        if clipped:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


@both_ops
def test_ranks_run_different_numbers_of_passes(job, op):
    check(job(3), uneven_passes, op=op, clipped=True)
    check(job(3), uneven_passes, environment=NOT_WAITING, op=op, clipped=False)


def joining(world, op):
    model = mlp()
    optimizer = world.wrap(sgd(model.parameters()), model, op=op)
    for _epoch in range(2):
        for step in range(max(world.ranks) + 1):
            optimizer.zero_grad()
            for number in range(2):
                world.backward(losses(model, step, number, skip=range(step)))
            optimizer.step()
        if world.distributed:
            last = hvd.join()
            hvd.broadcast_parameters(model.state_dict(), last)
            hvd.broadcast_optimizer_state(optimizer, last)
    return model


@every_mode
@both_ops
def test_joined_ranks_contribute_nothing(job, op, environment):
    check(job(3), joining, environment=environment, op=op)


def embeddings(world, kind, sparse_as_dense):
    torch.manual_seed(0)
    tables = nn.ModuleList(nn.Embedding(20, 4, sparse=True) for _ in range(2)).double()
    model = mlp()
    plain = torch.optim.SparseAdam(list(tables.parameters()), lr=0.1)
    optimizers = [
        world.wrap(plain, tables, sparse_as_dense=sparse_as_dense),
        world.wrap(sgd(model.parameters())),
    ]

    def loss_of(rank):
        rows = tables[0](torch.tensor([rank, step + 5, step + 5]))
        if rank == 0 and kind != "everywhere":
            return None if kind == "joined" else model(batch(step)).sum()
        return model(rows).square().mean()

    if kind == "joined" and world.ranks == [2]:
        time.sleep(0.15)  # Rank 0 sees a round that is open for long, and must not answer it.
    for step in range(0 if kind == "joined" and world.ranks == [0] else 3):  # noqa: B007
        for optimizer in optimizers:
            optimizer.zero_grad()
        world.backward(loss_of)
        world.backward(loss_of)
        assert tables[0].weight.grad.is_sparse
        assert tables[1].weight.grad is None
        for optimizer in optimizers:
            optimizer.step()
    if kind == "joined" and world.distributed:
        hvd.join()
        hvd.broadcast_parameters(nn.ModuleList([tables, model]).state_dict(), 1)
    return tables, model


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@pytest.mark.parametrize("kind", ["everywhere", "not on rank 0", "joined"])
def test_sparse_gradients(job, kind, sparse_as_dense):
    check(job(3), embeddings, kind=kind, sparse_as_dense=sparse_as_dense)


def sparse_and_dense(world):
    table = nn.Parameter(batch(0))
    optimizer = world.wrap(torch.optim.SGD([table], lr=0.1))

    def loss_of(rank):
        rows = nn.functional.embedding(torch.tensor([rank]), table, sparse=rank <= step)
        return None if rank == 2 else rows.sum()

    for step in range(4):  # noqa: B007 (read by loss_of)
        optimizer.zero_grad()
        world.backward(loss_of)
        if table.grad is not None:
            table.grad.mul_(0.5)
        optimizer.step()
    return table


def test_a_gradient_that_is_sparse_on_some_ranks_only(job):
    check(job(3), sparse_and_dense)


def zero_between_uneven_passes(model, optimizer):
    World().backward(losses(model, 0))
    if hvd.rank() == 0:
        optimizer.zero_grad()
        World().backward(losses(model, 1))
    optimizer.step()


def clip_after_too_few_passes(model, optimizer):
    optimizer.set_backward_passes_per_step(2)
    for number in range(2 - hvd.rank()):
        World().backward(losses(model, number))
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def unscale_after_too_few_passes(model, optimizer):
    optimizer.set_backward_passes_per_step(2)
    scaler = torch.amp.GradScaler("cpu")
    for number in range(2 - hvd.rank()):
        scaler.scale(losses(model, number)(hvd.rank())).backward()
    scaler.step(optimizer)


def overflow_while_a_rank_skips(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for step in range(2):
        optimizer.zero_grad(set_to_none=False)
        loss = scaler.scale(losses(model, step)(0) * float("inf"))
        if hvd.rank() == 0:
            loss.backward()
        scaler.step(optimizer)
        scaler.update()


def skip_the_step(model, optimizer):
    if hvd.rank() == 0:
        train(World(), model, optimizer, range(1))
    hvd.barrier()


def step_different_optimizers(_model, optimizer):
    other = World().wrap(sgd(mlp().parameters()))
    (other if hvd.rank() else optimizer).step()


def wrap_different_models(_model, _optimizer):
    model = mlp(widths=(4, 8 + hvd.rank(), 2))
    train(World(), model, World().wrap(sgd(model.parameters()), model))


def fail_backward_on_one_rank(model, optimizer):
    hidden = model[:2](batch(0))
    if hvd.rank() == 0:
        model[2:](hidden).sum().backward()
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[2:](hidden).sum().backward()
    optimizer.step()


def refused(program, message):
    with reinitialized(SMALL_BUCKETS):
        model = mlp()
        optimizer = World().wrap(sgd(model.parameters()), model)
        train(World(), model, optimizer, range(1))
        optimizer.zero_grad(set_to_none=False)
        with pytest.raises(MismatchError, match=message):
            program(model, optimizer)
        return bits(train(World(), model, optimizer))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (zero_between_uneven_passes, "Rank 0 zeroed or edited .* '0.weight' .* rank 1 did not"),
        (clip_after_too_few_passes, r"Rank 1 edited .* '0.weight' .* optimizer.synchronize\(\)"),
        (unscale_after_too_few_passes, r"Rank 1 edited .* optimizer.synchronize\(\)"),
        (
            overflow_while_a_rank_skips,
            r"synchronize\(\) on every rank before clipping or GradScaler",
        ),
        (skip_the_step, r"Call step\(\) on every rank"),
        (step_different_optimizers, "stepping different optimizers"),
        (wrap_different_models, "Rank . has no DistributedOptimizer like"),
        (fail_backward_on_one_rank, "Backward failed on rank 1"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_every_rank_is_told_the_fix_and_can_go_on(job, program, message):
    first, second = job(2).run(refused, program, message)
    assert first == second


def start_over_after_different_models():
    def trained(width):
        model = mlp(widths=(4, width, 2))
        return train(World(), model, World().wrap(sgd(model.parameters()), model))

    with reinitialized(SMALL_BUCKETS):
        with pytest.raises(MismatchError):
            trained(8 + hvd.rank())
        # Rank 0 has now wrapped this model twice, and rank 1 once.
        advice = r"equally often.* `except` block.* shutdown\(\) and init\(\)"
        with pytest.raises(MismatchError, match=advice):
            trained(8)
        hvd.shutdown()
        hvd.init()
        return bits(trained(8))


def test_after_different_models_the_ranks_are_told_how_to_start_over(job):
    first, second = job(2).run(start_over_after_different_models)
    assert first == second


def fail_once_in_a_compressor():
    class FailsOnce(hvd.Compression.none):
        calls = 0

        @classmethod
        def decompress(cls, tensor, context):
            cls.calls += 1
            if cls.calls == 1:
                raise ZeroDivisionError
            return tensor

    with reinitialized({**SMALL_BUCKETS, "ROUNDEL_OVERLAP": ("on", "off")[hvd.rank()]}):
        model = torch.nn.Sequential(*(torch.nn.Linear(10, 10) for _ in range(3)))
        plain = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = hvd.DistributedOptimizer(plain, compression=FailsOnce)
        with pytest.raises(ZeroDivisionError):
            model(torch.ones(10)).sum().backward()
        hvd.barrier()
        optimizer.zero_grad()
        (model(torch.ones(10)).sum() * (hvd.rank() + 1)).backward()
        return model[-1].bias.grad.tolist()


def test_ranks_that_differ_in_overlap_stay_in_step_after_an_exception(job):
    assert job(2).run(fail_once_in_a_compressor) == [[1.5] * 10] * 2

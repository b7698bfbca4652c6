"""What Lightning 1.9.5 and published research code assume of `horovod.torch`."""

import functools
import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import horovod.torch as hvd
from horovod.common.util import split_list
from horovod.torch import mpi_ops
from horovod.torch.compression import Compression
from horovod.torch.functions import broadcast_object

STEPS = 4


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double()


def momentum_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, rank, step):
    generator = torch.Generator().manual_seed(100 * rank + step)
    return (model(torch.randn(3, 4, generator=generator, dtype=torch.float64)) - 1).square().mean()


def assert_trained_like_one_process(model, zero_every=1):
    reference = new_model()
    optimizer = momentum_sgd(reference)
    for step in range(STEPS):
        if step % zero_every == 0:
            optimizer.zero_grad()
        for rank in range(hvd.size()):
            (loss_of(reference, rank, step) / hvd.size()).backward()
        optimizer.step()
    assert_close(model.state_dict(), reference.state_dict())


def test_lightning_finds_its_rank_in_the_environment(job):
    assert job(2).run(lambda: os.environ["HOROVOD_RANK"]) == ["0", "1"]


def test_lightning_recognises_the_wrapper_and_finds_the_class_under_it(job):
    def on_rank():
        wrapped = hvd.DistributedOptimizer(momentum_sgd(new_model()))
        assert "horovod" in str(type(wrapped))
        assert type(wrapped).__bases__[0] is torch.optim.SGD
        assert type(wrapped).__name__ == "SGD"

    job(2).run(on_rank)


@pytest.mark.parametrize("accumulated", [1, 2])
def test_lightning_trains_through_a_proxy_that_copies_the_wrappers_attributes(job, accumulated):
    def proxy_of(optimizer):
        # Of the plain class, so that its `zero_grad` goes past the wrapper's.
        class Proxy(type(optimizer).__bases__[0]):
            def __init__(self):
                vars(self).update(vars(optimizer))

            def step(self, closure=None):
                return optimizer.step(closure=closure)

        return Proxy()

    def on_rank():
        model = new_model(seed=hvd.rank())
        optimizer = momentum_sgd(model)
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        optimizer = hvd.DistributedOptimizer(
            optimizer,
            backward_passes_per_step=accumulated,
            named_parameters=list(model.named_parameters()),
        )
        proxy = proxy_of(optimizer)

        def closure(step):
            loss = loss_of(model, hvd.rank(), step)
            if step % accumulated == 0:
                proxy.zero_grad()
            loss.backward()
            optimizer.synchronize()
            return loss

        # Lightning steps after every batch here, even while it accumulates.
        with optimizer.skip_synchronize():
            for step in range(STEPS):
                proxy.step(functools.partial(closure, step))
        assert_trained_like_one_process(model, zero_every=accumulated)

    job(2).run(on_rank)


def test_lightning_joins_before_every_collective(job):
    def on_rank():
        for step in range(STEPS):
            hvd.join()
            assert hvd.allreduce(torch.tensor(hvd.rank() + step), op=hvd.Sum) == 1 + 2 * step
            hvd.join(hvd.local_rank())
            assert hvd.allgather(torch.tensor([hvd.rank()])).tolist() == [0, 1]
            hvd.join()
            assert hvd.broadcast_object("best.ckpt" if hvd.rank() else None, 1) == "best.ckpt"

    job(2).run(on_rank)


def test_research_code_reduces_from_its_own_hooks(job):
    def on_rank():
        model = new_model()
        optimizer = momentum_sgd(model)
        names = {parameter: name for name, parameter in model.named_parameters()}
        handles = []

        def start(parameter):
            handle = mpi_ops.allreduce_async_(
                parameter.grad, None, names[parameter], mpi_ops.Average
            )
            handles.append(handle)

        for parameter in names:
            parameter.register_post_accumulate_grad_hook(start)
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, mpi_ops.rank(), step).backward()
            while handles:
                if mpi_ops.poll(handles[-1]):
                    mpi_ops.synchronize(handles.pop())
            optimizer.step()
        assert_trained_like_one_process(model)

    job(2).run(on_rank)


def test_research_code_reduces_in_groups_that_the_root_chose(job):
    def on_rank():
        model = new_model(seed=mpi_ops.local_rank())
        parameters = dict(model.named_parameters())
        for handle in [mpi_ops.broadcast_async_(p.data, 0, n) for n, p in parameters.items()]:
            mpi_ops.synchronize(handle)
        groups = broadcast_object(split_list(list(parameters), 3 + mpi_ops.rank()), root_rank=0)
        optimizer = momentum_sgd(model)
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, mpi_ops.rank(), step).backward()
            handles = [
                mpi_ops.grouped_allreduce_async_([parameters[n].grad for n in group], name=group[0])
                for group in groups
            ]
            for handle in handles:
                mpi_ops.synchronize(handle)
            optimizer.step()
        assert_trained_like_one_process(model)

    job(2).run(on_rank)


def test_research_code_gathers_compressed_top_entries_of_unequal_number(job):
    def on_rank():
        gradient = torch.tensor([1.0, 2.0, 3.0, 4.0])
        values, indices = gradient.topk(mpi_ops.rank() + 1)
        values, context = Compression.fp16.compress(values)
        assert values.dtype == torch.float16
        handles = [mpi_ops.allgather_async(values, "values"), mpi_ops.allgather_async(indices)]
        values, indices = map(mpi_ops.synchronize, handles)
        total = torch.zeros(4).index_add(0, indices, Compression.fp16.decompress(values, context))
        return (total / mpi_ops.size()).tolist()

    assert job(2).run(on_rank) == [[0, 0, 1.5, 4]] * 2


def test_research_code_reads_the_wrappers_parameter_names(job):
    def on_rank():
        model = new_model()
        wrapped = hvd.DistributedOptimizer(momentum_sgd(model), model.named_parameters())
        return wrapped._parameter_names.get(model[2].bias)

    assert job(2).run(on_rank) == ["2.bias"] * 2

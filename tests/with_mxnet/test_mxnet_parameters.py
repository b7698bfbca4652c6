"""`broadcast_parameters`, above all with deferred initialisation."""

import copy

import mxnet as mx
import numpy as np
import pytest
from mxnet.base import MXNetError
from mxnet.gluon import nn
from numpy.testing import assert_array_equal

import roundel.mxnet as hvd


def deferred_net(seed, hybrid=False, contexts=None):
    mx.random.seed(seed)
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Conv2D(16, 3), nn.BatchNorm(), nn.Dense(3))
    net.initialize(mx.init.Xavier(), contexts)
    net.hybridize(hybrid)
    return net


def outputs(net, context=None):
    return net(mx.nd.ones((2, 16, 5, 5), context)).asnumpy()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("hybrid", [False, True])
def test_the_first_forward_pass_uses_the_roots_weights(job, size, hybrid):
    def on_rank():
        expected = outputs(deferred_net(1, hybrid))
        net = deferred_net(hvd.rank(), hybrid)
        hvd.broadcast_parameters(net.collect_params(), root_rank=1)
        with mx.autograd.record(train_mode=False):
            first = net(mx.nd.ones((2, 16, 5, 5)))
        first.backward()
        gradients = [p.grad() for p in net.collect_params().values() if p.grad_req != "null"]
        averages = hvd.grouped_allreduce(gradients, op=hvd.Max)
        np.testing.assert_allclose(first.asnumpy(), expected, rtol=1e-4)
        for average, own in zip(averages, gradients, strict=True):
            assert_array_equal(average.asnumpy(), own.asnumpy())
        assert any(gradient.abs().max() > 0 for gradient in gradients)

    job(size).run(on_rank)


def test_a_grouped_allreduce_directly_after_a_deferred_broadcast(job):
    def on_rank():
        expected = outputs(deferred_net(0))
        net = deferred_net(hvd.rank())
        hvd.broadcast_parameters(net.collect_params())
        before = hvd.grouped_allreduce([mx.nd.ones(2), mx.nd.ones(3)], op=hvd.Sum)
        net(mx.nd.ones((2, 16, 5, 5)))
        hvd.grouped_allreduce_([p.data() for p in net.collect_params().values()])
        assert [each.asnumpy().tolist() for each in before] == [[2, 2], [2, 2, 2]]
        assert_array_equal(outputs(net), expected)

    job(2).run(on_rank)


def test_models_initialise_in_a_different_order_on_each_rank(job):
    def on_rank():
        nets = {prefix: deferred_net(hvd.rank()) for prefix in "ab"}
        for prefix, net in nets.items():
            hvd.broadcast_parameters(net.collect_params(), prefix=prefix)
        for prefix in ("ab", "ba")[hvd.rank()]:
            nets[prefix](mx.nd.ones((2, 16, 5, 5)))
        return [outputs(net).tolist() for net in nets.values()]

    first, second = job(2).run(on_rank)
    assert first == second
    assert first[0] != first[1]


@pytest.mark.parametrize("initialised", [(0,), (1,), (0, 1)])
def test_some_ranks_have_initialised_already(job, initialised):
    def on_rank():
        net = deferred_net(hvd.rank())
        before = outputs(net) if hvd.rank() in initialised else None
        hvd.broadcast_parameters(net.collect_params())
        return before, outputs(net)

    (before, root), (_, other) = job(2).run(on_rank)
    assert_array_equal(root, other)
    if 0 in initialised:
        assert_array_equal(root, before)


def test_a_deferred_broadcast_happens_once_and_for_each_copy(job):
    def on_rank():
        net = deferred_net(hvd.rank(), contexts=[mx.cpu(0), mx.cpu(1)])
        hvd.broadcast_parameters(net.collect_params())
        hvd.broadcast_parameters(net.collect_params())
        twin = copy.deepcopy(net)
        results = [outputs(net, mx.cpu(1)), outputs(twin)]
        if hvd.rank() == 1:
            net.collect_params().reset_ctx(mx.cpu(2))
            results[0] = outputs(net, mx.cpu(2))
        return results

    assert_array_equal(*job(2).run(on_rank))


def test_a_dict_of_arrays_in_any_order_with_one_under_two_keys(job):
    def on_rank():
        tied = mx.nd.full(2, hvd.rank())
        entries = [("a", tied), ("b", tied), ("c", mx.np.array([hvd.rank()], dtype="int64"))]
        arrays = dict(entries[:: 1 if hvd.rank() else -1])
        hvd.broadcast_parameters(arrays, 1)
        return {name: array.asnumpy().tolist() for name, array in arrays.items()}

    assert job(2).run(on_rank) == [{"a": [1, 1], "b": [1, 1], "c": [1]}] * 2


def test_ranks_with_different_models_are_told_before_anything_is_written(job):
    def on_rank():
        rank = hvd.rank()
        first = mx.nd.array([rank])
        deferred = mx.gluon.Parameter("b", shape=(3, rank), allow_deferred_init=True)
        deferred.initialize()
        for rest, text in [
            ({f"b{rank}": first}, "rank 0 has 'b0' and rank 1 does not"),
            ({"b": mx.nd.ones(1 + rank)}, r"shape \(2,\) on rank 1 but .* \(1,\) on rank 0"),
            ({"b": mx.nd.ones((2, 1)) if rank else deferred}, r"\(3, 0\) on rank 0"),
        ]:
            with pytest.raises(MXNetError, match=text) as raised:
                hvd.broadcast_parameters({"a": first, **rest})
            assert isinstance(raised.value, hvd.MismatchError)
        return first.asscalar()

    assert job(2).run(on_rank) == [0, 1]


def test_wrong_arguments():
    with pytest.raises(ValueError, match="collect_params"):
        hvd.broadcast_parameters([mx.nd.ones(1)])
    with pytest.raises(ValueError, match=r"'epoch'.*broadcast_object"):
        hvd.broadcast_parameters({"epoch": 3})
    with pytest.raises(RuntimeError, match=r"Parameter .* has not been initialized"):
        hvd.broadcast_parameters(nn.Dense(1).collect_params())

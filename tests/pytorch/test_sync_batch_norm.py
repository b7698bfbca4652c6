"""`SyncBatchNorm` on the ranks' shares of a batch, against PyTorch's layer on all of it."""

import pytest
import torch
from one_process import batch, check, sgd
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd

CHANNELS = 3
PLAIN = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def layers(dims, dtype=torch.float64, **options):
    """Ours and the reference, with equal weights that are not the trivial ones."""
    torch.manual_seed(0)
    plain = PLAIN[dims](CHANNELS, **options).to(dtype)
    for parameter in plain.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    synced = hvd.SyncBatchNorm(CHANNELS, **options).to(dtype)
    synced.load_state_dict(plain.state_dict())
    return synced, plain


def compare_pass(synced, plain, inputs, batches, tolerance=1e-10):
    """One forward and backward pass of each layer; `batches` is the rows of each rank."""

    def share(whole):
        return whole.detach().split(batches)[hvd.rank()]

    def close(actual, expected):
        assert_close(actual, expected, rtol=tolerance, atol=tolerance)

    upstream = torch.randn_like(inputs)
    whole, own = inputs.clone().requires_grad_(), share(inputs).clone().requires_grad_()
    synced.zero_grad()
    plain.zero_grad()
    expected, actual = plain(whole), synced(own)
    expected.backward(upstream)
    actual.backward(share(upstream))

    close(actual, share(expected))
    close(own.grad, share(whole.grad))
    close(synced.state_dict(), plain.state_dict())
    for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
        close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad)
    return actual


def compare_training_and_eval(batches, dims=4, **options):
    synced, plain = layers(dims, **options)
    shape = (sum(batches), CHANNELS, 4, 2, 3)[:dims]
    for step, training in enumerate([True, True, True, False]):
        inputs = torch.randn(shape, dtype=torch.float64) * 3 + step
        compare_pass(synced.train(training), plain.train(training), inputs, batches)


@pytest.mark.parametrize("dims", PLAIN)
@pytest.mark.parametrize("batches", [[4], [2, 2], [1, 1], [5, 1, 3], [0, 4, 2], [0, 0, 3]], ids=str)
def test_matches_one_process_for_any_split(job, batches, dims):
    job(len(batches)).run(compare_training_and_eval, batches, dims)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": None},
        {"momentum": 0.6, "eps": 0.1},
        {"affine": False},
        {"track_running_stats": False},
        {"affine": False, "track_running_stats": False, "momentum": None},
    ],
    ids=str,
)
def test_matches_one_process_with_any_options(job, options):
    job(2).run(compare_training_and_eval, [3, 1], **options)


@pytest.mark.parametrize(
    ("input_type", "layer_type", "tolerance"),
    [
        (torch.float32, torch.float32, 1e-5),
        (torch.bfloat16, torch.bfloat16, 5e-2),
        (torch.bfloat16, torch.float32, 2e-2),
        (torch.float16, torch.float32, 3e-3),
    ],
)
def test_narrow_types_and_channels_last_are_kept(job, input_type, layer_type, tolerance):
    def on_rank():
        synced, plain = layers(4, layer_type)
        inputs = torch.randn(5, CHANNELS, 2, 2).to(input_type, memory_format=torch.channels_last)
        output = compare_pass(synced, plain, inputs, [2, 3], tolerance)
        assert output.is_contiguous(memory_format=torch.channels_last)

    job(2).run(on_rank)


def test_a_large_mean_does_not_swamp_the_variance(job):
    def on_rank():
        inputs = (1e4 + torch.arange(8.0)).view(-1, 1)
        layer = hvd.SyncBatchNorm(1, momentum=1)
        layer(inputs.chunk(2)[hvd.rank()])
        return layer.running_var.item()

    assert job(2).run(on_rank) == [pytest.approx(6)] * 2


def test_eval_needs_no_other_rank(job):
    def on_rank():
        if hvd.rank() == 0:
            synced, plain = layers(2)
            inputs = batch(0, width=CHANNELS)
            assert_close(synced.eval()(inputs), plain.eval()(inputs))

    job(2).run(on_rank)


def test_ranks_that_have_joined_count_for_nothing(job):
    def on_rank():
        synced, plain = layers(2)
        if hvd.rank() < 2:
            compare_pass(synced, plain, torch.randn(5, CHANNELS, dtype=torch.float64), [2, 3])
        hvd.join()

    job(3).run(on_rank)


def test_too_few_dimensions_or_values_are_refused(job):
    def on_rank():
        layer = hvd.SyncBatchNorm(CHANNELS)
        with pytest.raises(ValueError, match="2 or more dimensions"):
            layer(torch.ones(CHANNELS))
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            layer(torch.ones(hvd.rank(), CHANNELS))
        return int(layer.num_batches_tracked)

    assert job(2).run(on_rank) == [0, 0]


@pytest.mark.parametrize("batches", [[3, 3], [4, 0, 2]], ids=str)
def test_training_reaches_the_weights_of_one_process(job, batches):
    def scenario(world):
        norm = hvd.SyncBatchNorm if world.distributed else nn.BatchNorm1d
        torch.manual_seed(0)
        model = nn.Sequential(
            norm(4), nn.Linear(4, 5), norm(5), nn.ReLU(inplace=True), nn.Linear(5, 2), norm(2)
        ).double()
        optimizer = world.wrap(sgd(model.parameters()), model, op=hvd.Sum)
        for _ in range(3):
            inputs = torch.randn(sum(batches), 4, dtype=torch.float64)
            if world.distributed:
                inputs = inputs.split(batches)[hvd.rank()]
            optimizer.zero_grad()
            (model(inputs) - 1).pow(4).sum().div(100).backward()
            optimizer.step()
        return [model, *model.buffers()]

    check(job(len(batches)), scenario)

"""pytorch-ignite, unchanged, on its Horovod back end."""

import ignite.distributed as idist
import pytest
import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, ConfusionMatrix, Loss
from torch import nn
from torch.utils.data import TensorDataset

import horovod.torch as hvd

ROWS = 24


def train_and_evaluate():
    """The same program for one process and for many. A batch is all of the data."""
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(ROWS, 4, dtype=torch.float64), torch.randint(3, (ROWS,)))
    loader = idist.auto_dataloader(data, batch_size=ROWS, shuffle=True)
    torch.manual_seed(idist.get_rank())  # So that auto_model has to make the weights equal.
    model = idist.auto_model(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double())
    optimizer = idist.auto_optim(torch.optim.Adam(model.parameters(), lr=0.05))
    criterion = nn.CrossEntropyLoss()
    create_supervised_trainer(model, optimizer, criterion).run(loader, max_epochs=5)
    metrics = {"accuracy": Accuracy(), "loss": Loss(criterion), "confusion": ConfusionMatrix(3)}
    evaluated = create_supervised_evaluator(model, metrics).run(loader)
    return model.state_dict(), evaluated.metrics


def test_parallel_spawns_ranks_that_reach_the_results_of_one_process(tmp_path):
    def on_rank(local_rank):
        assert (idist.backend(), idist.get_world_size()) == ("horovod", 2)
        torch.save(train_and_evaluate(), tmp_path / str(local_rank))

    with idist.Parallel(backend="horovod", nproc_per_node=2) as parallel:
        parallel.run(on_rank)

    expected_weights, expected_metrics = train_and_evaluate()
    for rank in range(2):
        weights, metrics = torch.load(tmp_path / str(rank))
        torch.testing.assert_close(weights, expected_weights)
        torch.testing.assert_close(metrics, expected_metrics, rtol=1e-6, atol=0)


@pytest.fixture
def in_parallel(job):
    """Runs a function as a script under `horovodrun` would: ignite calls init and shutdown."""

    def on_rank(function):
        hvd.shutdown()
        with idist.Parallel(backend="horovod") as parallel:
            parallel.run(function)
        assert not hvd.is_initialized()
        hvd.init()

    return lambda function: job(3).run(on_rank, function)


def test_collectives(in_parallel):
    def on_rank(rank):
        assert (idist.get_rank(), idist.get_nproc_per_node(), idist.get_nnodes()) == (rank, 3, 1)
        for op, expected in {"SUM": 9, "AVERAGE": 3, "MIN": 2, "MAX": 4, "PRODUCT": 24}.items():
            assert idist.all_reduce(rank + 2, op) == expected
            assert idist.all_reduce(torch.tensor([rank + 2.0]), op).tolist() == [expected]
        assert idist.all_reduce(torch.eye(3)[rank], "ADASUM").tolist() == [1, 1, 1]

        assert idist.all_gather(rank) == [0, 1, 2]
        assert idist.all_gather("x" * rank) == ["", "x", "xx"]
        assert idist.all_gather({"rank": rank}) == [{"rank": r} for r in range(3)]
        assert idist.all_gather(torch.full((rank,), rank)).tolist() == [1, 2, 2]

        assert idist.broadcast(f"from {rank}", src=1) == "from 1"
        sent = torch.ones(2, 3) if rank == 2 else None
        assert idist.broadcast(sent, src=2, safe_mode=True).equal(torch.ones(2, 3))

    in_parallel(on_rank)


def test_barriers_and_gathers_with_and_without_a_process_set(in_parallel, tmp_path):
    def on_rank(rank):
        (tmp_path / f"all {rank}").touch()
        idist.barrier()
        assert len(list(tmp_path.glob("all *"))) == 3

        group = idist.new_group([0, 2])
        gathered = idist.all_gather(torch.tensor([rank]), group=group)
        assert gathered.tolist() == ([1] if rank == 1 else [0, 2])
        if group.included():
            (tmp_path / f"member {rank}").touch()
            hvd.barrier(process_set=group)
            assert len(list(tmp_path.glob("member *"))) == 2

        # The members have now made more calls than rank 1, which leaves Horovod hanging here.
        assert idist.all_reduce(1) == 3
        with idist.one_rank_first(1):
            assert (tmp_path / "prepared").exists() == (rank != 1)
            (tmp_path / "prepared").touch()

    in_parallel(on_rank)

"""Holds the `horovod` package to the names and signatures of Horovod 0.28.1, elastic aside."""

import functools
import importlib
import inspect
import json
from pathlib import Path

import pytest

import horovod.torch as hvd
import roundel.torch

NAMES = json.loads(Path(__file__).with_name("horovod_names.json").read_text())
UNRELEASED = [
    "horovod.common.elastic",
    "horovod.data",
    "horovod.keras",
    "horovod.mxnet",
    "horovod.ray.runner",
    "horovod.runner.elastic.discovery",
    "horovod.spark",
    "horovod.tensorflow",
    "horovod.tensorflow.keras",
    "horovod.torch.elastic",
]


def parameters(function):
    # With the default's type, because 0, 0.0, False and Average are all equal.
    return [
        (p.name, p.kind, p.default, type(p.default))
        for p in inspect.signature(function).parameters.values()
    ]


@pytest.mark.parametrize("module", NAMES)
def test_names_and_signatures_are_horovods(module):
    offered = importlib.import_module(module)
    for entry in NAMES[module]:
        name, has_signature, listed = entry.removesuffix(")").partition("(")
        assert hasattr(offered, name), f"{module}.{name} is missing"
        if has_signature:
            expected = eval(f"lambda {listed}: None", dict(vars(hvd)))
            assert parameters(getattr(offered, name)) == parameters(expected), entry


@pytest.mark.parametrize("module", [module for module in NAMES if "torch" in module])
def test_torch_names_are_roundels_own_objects(module):
    offered = functools.reduce(getattr, module.split(".")[2:], hvd)
    shared = {entry.partition("(")[0] for entry in NAMES[module]} & set(roundel.torch.__all__)
    assert shared
    for name in shared:
        assert getattr(offered, name) is getattr(roundel.torch, name)


def test_operators_have_horovods_values():
    assert [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product] == list(range(6))


@pytest.mark.parametrize("module", UNRELEASED)
def test_importing_an_unreleased_part_says_so(module):
    with pytest.raises(ImportError, match="is not in this release of Roundel") as raised:
        importlib.import_module(module)
    assert module.startswith(raised.value.name)


def test_touching_elastic_says_so():
    with pytest.raises(AttributeError, match=r"horovod\.torch\.elastic is not in this release"):
        _ = hvd.elastic.run
    with pytest.raises(ImportError, match=r"horovod\.torch\.elastic is not in this release"):
        from horovod.torch import elastic  # noqa: F401
    with pytest.raises(AttributeError, match="has no attribute 'plastic'"):
        _ = hvd.plastic

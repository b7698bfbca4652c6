"""Holds `horovod.mxnet` to the names and signatures of Horovod 0.28.1."""

from signatures import check_module

import horovod.mxnet as hvd
import roundel.mxnet


def test_names_and_signatures_are_horovods():
    check_module("horovod.mxnet")


def test_names_are_roundels_own_objects():
    for name in roundel.mxnet.__all__:
        assert getattr(hvd, name) is getattr(hvd.mpi_ops, name) is getattr(roundel.mxnet, name)
    assert hvd.functions.broadcast_object is hvd.broadcast_object
    assert hvd.functions.allgather_object is hvd.allgather_object
    assert (
        hvd.compression.FP16Compressor is hvd.compression.Compression.fp16 is hvd.Compression.fp16
    )
    assert issubclass(hvd.compression.NoneCompressor, hvd.compression.Compressor)

from roundel.torch import SyncBatchNorm

__all__ = ["SyncBatchNorm"]

from roundel.tensorflow import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]

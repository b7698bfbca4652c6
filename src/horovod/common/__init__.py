from horovod.common import exceptions, process_sets, util

__all__ = ["exceptions", "process_sets", "util"]

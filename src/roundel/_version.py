__version__ = "0.1.0"
# Programs compare Horovod's version, some of them as text, so ours is only a local tag on it.
HOROVOD_VERSION = f"0.28.1+roundel.{__version__}"

"""What to say about the parts of Horovod that Roundel does not offer."""

from typing import NoReturn


def refusal(module: str) -> str:
    return (
        f"{module} is not in this release of Roundel, which stands in for Horovod here. It offers "
        "horovod.torch, .tensorflow, .keras, .mxnet and horovod.run, without elastic mode."
    )


def refuse_attribute(module: str, name: str) -> NoReturn:
    """An AttributeError either way, so that hasattr(hvd, "elastic") is a working test."""
    if name == "elastic":
        raise AttributeError(refusal(f"{module}.elastic"))
    raise AttributeError(f"module {module!r} has no attribute {name!r}")

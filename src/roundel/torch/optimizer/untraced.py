"""Hides the wrapper's bookkeeping from `torch.compile`.

When a compiled function calls `backward` or `step`, every Python frame below it is a candidate
for tracing, autograd hooks included.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Have `function`, and all that it calls, run as plain Python."""
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        # Early versions of torch can only wrap the function, which costs microseconds a call.
        return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    # The mark above stops a trace from starting here; this one, from being continued into here.
    vars(function)["_torchdynamo_disable"] = True
    return function

"""Notices when the real Horovod is installed beside Roundel."""

import os
import sys
import warnings


def warn_if_horovod_is_installed() -> None:
    """Both distributions own the `horovod` package and `horovodrun`, and overwrite each other."""
    # By name, because importing importlib.metadata would double the cost of importing Roundel.
    for folder in sys.path:
        try:
            entries = os.listdir(folder)
        except OSError:
            continue
        for entry in entries:
            if entry.startswith("horovod-") and entry.endswith((".dist-info", ".egg-info", ".egg")):
                warnings.warn(
                    f"The real Horovod is installed too ({os.path.join(folder, entry)}). It and "
                    "Roundel both provide `horovod` and `horovodrun`, so you may get either, or "
                    "a mix. Run `pip uninstall horovod roundel`, then install Roundel again.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return

"""Horovod's YAML config file."""

import difflib
import importlib
import sys
from pathlib import Path

from roundel.cli.horovod_flags import ACCEPTED, REFUSED, refusal
from roundel.settings import TABLE, Setting, Switch

_SETTINGS = {key: row for row in TABLE.values() for key in row.keys}
_ACCEPTED = {flag.key for flags in ACCEPTED.values() for flag in flags if flag.key}
_REFUSED = {flag.key: feature for feature, flags in REFUSED.items() for flag in flags if flag.key}


def read_config_file(path: str) -> dict[str, str]:
    """The variables that the file sets."""
    assignments: dict[str, str] = {}
    for key, value in _entries(path).items():
        if value is None or key in _ACCEPTED:
            continue
        if key in _SETTINGS:
            try:
                assignments |= _assignments(_SETTINGS[key], str(value))
            except ValueError as error:
                raise ValueError(f"{path}: {key}: {value!r} {error}.") from None
        elif key in _REFUSED:
            if value is not False and value != "":
                raise ValueError(refusal(f"{path}: {key}", _REFUSED[key]))
        elif key == "controller":
            if str(value).lower() == "mpi":
                raise ValueError(refusal(f"{path}: controller: mpi", "MPI"))
            if str(value).lower() != "gloo":
                raise ValueError(f"{path}: controller: {value!r} is not valid; use gloo.")
        else:
            # Horovod allows unknown keys, so files that have them must still run.
            near = difflib.get_close_matches(key, [*_SETTINGS, *_ACCEPTED, *_REFUSED], n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            print(f"roundel: {path}: ignoring the unknown key {key}.{hint}", file=sys.stderr)
    return assignments


def _assignments(row: Setting, text: str) -> dict[str, str]:
    if row.key_is_negated:
        text = str(not Switch().parse(text))
    if not isinstance(row.kind, Switch):
        # YAML reads a bare on or off as a boolean.
        text = {"True": "on", "False": "off"}.get(text, text)
    return row.assignments(text)


def _entries(path: str) -> dict[str, object]:
    """The file's values by section.key."""
    try:
        yaml = importlib.import_module("yaml")
    except ImportError:
        raise ValueError("--config-file needs PyYAML: run `pip install pyyaml`.") from None
    try:
        document = yaml.safe_load(Path(path).read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict | None):
        raise ValueError(f"{path} must hold sections of keys, such as `params:`.")
    entries: dict[str, object] = {}
    for section, content in (document or {}).items():
        if isinstance(content, dict):
            entries |= {f"{section}.{key}": value for key, value in content.items()}
        else:
            entries[str(section)] = content
    return entries

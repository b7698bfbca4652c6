"""Host lists, from -H or a hostfile."""

import codecs
import re
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_NAME = r"(?P<name>[A-Za-z0-9_.-]+)"
_LIST_ITEM = re.compile(rf"{_NAME}:(?P<slots>[0-9]+)")
# Open MPI's form, which may have further key=value fields, or MPICH's.
_FILE_LINE = re.compile(
    rf"{_NAME}(?:\s*:\s*|(?:\s+[\w-]+=\S+)*?\s+slots\s*=\s*)(?P<slots>[0-9]+)(?:\s+[\w-]+=\S+)*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Host:
    name: str
    slots: int


def parse_hosts(text: str) -> list[Host]:
    hosts = []
    for item in text.split(","):
        if not (match := _LIST_ITEM.fullmatch(item.strip())):
            raise ValueError(
                f"The host list has {item!r}, which is not host:slots, as in localhost:4."
            )
        hosts.append(Host(match["name"], int(match["slots"])))
    return hosts


def read_hostfile(path: str) -> list[Host]:
    data = Path(path).read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    hosts = []
    for number, line in enumerate(text.splitlines(), start=1):
        if content := line.partition("#")[0].strip():
            if not (match := _FILE_LINE.fullmatch(content)):
                raise ValueError(
                    f"{path}, line {number}: {content!r} is not a host and its slots, "
                    "as in `localhost slots=4`."
                )
            hosts.append(Host(match["name"], int(match["slots"])))
    if not hosts:
        raise ValueError(f"{path} lists no host. Add a line such as `localhost slots=4`.")
    return hosts


def choose_host(size: int, hosts: str | None, hostfile: str | None) -> str:
    """The name under which this machine runs `size` ranks, given a list, a file or neither."""
    if hosts is not None and hostfile is not None:
        raise ValueError("Give either hosts or a hostfile, not both.")
    if hosts is not None:
        return _only_host(size, parse_hosts(hosts))
    if hostfile is not None:
        return _only_host(size, read_hostfile(hostfile))
    return "localhost"


def _only_host(size: int, hosts: Sequence[Host]) -> str:
    for host in hosts:
        if not _is_this_machine(host.name):
            raise ValueError(
                f"The host {host.name!r} is not this machine, and this release runs on one host. "
                "Start the job there, or list only localhost."
            )
    if (slots := sum(host.slots for host in hosts)) < size:
        raise ValueError(
            f"{size} processes were asked for, but the hosts' slots add up to {slots}. "
            "Start fewer processes, or list more slots."
        )
    name = hosts[0].name
    if sum(host.slots for host in hosts if host.name == name) < size:
        # Horovod would number local ranks from 0 under each name.
        print(
            f"roundel: every listed host is this machine, so the {size} ranks run as one host.",
            file=sys.stderr,
        )
    return name


def _is_this_machine(name: str) -> bool:
    own = socket.gethostname().lower()
    if name.lower() in ("localhost", own, own.partition(".")[0]):
        return True
    try:
        candidates = socket.getaddrinfo(name, 0, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return False
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(address)  # Only an address of our own can be bound.
        except OSError:
            continue
        return True
    return False

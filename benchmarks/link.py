"""A slow link between local ranks: the loopback interface of a network namespace of our own, limited by tc."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.utils.errors import UserError, require

_BITS = {"kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
_UNSHARE = ("unshare", "--user", "--map-root-user", "--net")  # a user namespace needs no privilege
_OUTER_NAMESPACE = "MEGATRON_LITE_OUTER_NETWORK"


@dataclass(frozen=True)
class Link:
    """Both directions share the rate. Get one from `enter_link`."""

    rate: str  # as tc writes it
    bytes_per_second: float

    @contextmanager
    def throttled(self) -> Iterator[None]:
        """Outside this block, the interface is a plain loopback."""
        # A burst as large as a message would hide the transfers by itself.
        _run("tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", self.rate, "burst", "80kb", "latency", "2s")
        try:
            yield
        finally:
            _run("tc", "qdisc", "delete", "dev", "lo", "root")

    def bytes_sent(self) -> int:
        """The interface's own count, which includes packet headers."""
        lines = (line.partition(":") for line in Path("/proc/self/net/dev").read_text().splitlines())
        counters = {name.strip(): numbers.split() for name, _, numbers in lines}
        return int(counters["lo"][8])  # eight counters of what was received come first

    def hidden_share(self, step_bytes: float, step_seconds: float, loopback_seconds: float) -> float:
        """The share of a step's transfer time that does not make the step longer."""
        return 1 - (step_seconds - loopback_seconds) / (step_bytes / self.bytes_per_second)


def enter_link(rate: str) -> Link:
    """Starts this program again in a new network namespace, and returns only there."""
    parsed = re.fullmatch(r"([1-9]\d*)([kmg]bit)", rate)
    if parsed is None:
        raise UserError(f"--link {rate} is not a rate such as 100mbit or 1gbit.")
    unshare, _, _ = (_find(program) for program in ("unshare", "ip", "tc"))
    namespace = os.readlink("/proc/self/ns/net")
    if os.environ.get(_OUTER_NAMESPACE, namespace) == namespace:
        _run(*_UNSHARE, "true")  # after exec, we could no longer explain a refusal
        os.execve(unshare, [*_UNSHARE, sys.executable, *sys.orig_argv[1:]], os.environ | {_OUTER_NAMESPACE: namespace})
    _run("ip", "link", "set", "lo", "up")
    return Link(rate, int(parsed[1]) * _BITS[parsed[2]] / 8)


def _find(program: str) -> str:
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if path is None:
        raise UserError(f"--link needs {program}, which is not installed. Install util-linux and iproute2.")
    return path


def _run(program: str, *arguments: str) -> None:
    result = subprocess.run([_find(program), *arguments], capture_output=True, text=True)
    require(
        result.returncode == 0,
        f"--link needs user namespaces and the kernel's tbf queue, but `{program} {' '.join(arguments)}` says: "
        f"{result.stderr.strip()}",
    )

"""Machines on this one: network namespaces that share a switch, which lies in the first."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.commands import ROOT, wait_until

ADDRESSES = ("10.231.0.1", "10.231.0.2", "10.231.0.3")


class Machines:
    """The namespaces lie in a user namespace, so they need no privilege and end with their processes."""

    def __init__(self):
        self._started, self._holders = [], ()

    @staticmethod
    def are_possible():
        probe = "PATH=$PATH:/usr/sbin:/sbin; unshare --user --map-root-user --net ip link add type veth"
        return subprocess.run(["sh", "-c", probe], capture_output=True).returncode == 0

    def build(self):
        first = self._hold(["unshare", "--user", "--map-root-user"])
        beside = ["nsenter", "--target", str(first), "--user", "--preserve-credentials", "unshare"]
        self._holders = first, *(self._hold(beside) for _ in ADDRESSES[1:])
        self._run(0, "ip link add cable type bridge")
        for machine, holder in enumerate(self._holders[1:], start=1):
            self._run(0, f"ip link add port{machine} master cable up type veth peer name cable netns {holder}")
        for machine, address in enumerate(ADDRESSES):
            self._run(machine, f"ip address add {address}/24 dev cable && ip link set cable up && ip link set lo up")
            self._run(machine, f"hostname {address}")  # which needs no name server to look up

    def start(self, machine, arguments, log, folder=ROOT, **environment):
        """Runs Python there."""
        path = os.pathsep.join([os.environ["PYTHONPATH"], *sys.path])
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "PYTHONPATH": path} | environment
        with open(log, "w") as output:
            return self._spawn(
                [*self._enter(machine), sys.executable, *shlex.split(arguments)],
                cwd=folder,
                env=environment,
                stdout=output,
                stderr=output,
            )

    def cut_power(self, machine):
        """Every process that `start` has led to there dies at once, and the kernel closes their sockets."""
        self._signal(machine, signal.SIGKILL)

    def go_silent(self, machine):
        """No packet comes from there any more, and no socket is closed."""
        self._run(0, f"ip link set port{machine} nomaster")
        self._signal(machine, signal.SIGSTOP)

    def repair(self, machine):
        self.cut_power(machine)
        self._run(0, f"ip link set port{machine} master cable")

    def close(self):
        for machine in range(len(self._holders)):
            self.cut_power(machine)
        for process in self._started:
            process.kill()
            process.wait()

    def _signal(self, machine, number):
        namespace = os.readlink(f"/proc/{self._holders[machine]}/ns/net")
        assert namespace != os.readlink("/proc/self/ns/net")
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                if os.readlink(link) == namespace and int(link.parts[2]) != self._holders[machine]:
                    os.kill(int(link.parts[2]), number)

    def _hold(self, command):
        holder = self._spawn([*command, "--net", "--uts", "sleep", "3600"])
        wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n", holder)
        return holder.pid

    def _enter(self, machine):
        return [
            "nsenter",
            "--target",
            str(self._holders[machine]),
            "--user",
            "--preserve-credentials",
            "--net",
            "--uts",
        ]

    def _run(self, machine, script):
        subprocess.run([*self._enter(machine), "sh", "-c", f"PATH=$PATH:/usr/sbin:/sbin; {script}"], check=True)

    def _spawn(self, command, **options):
        self._started.append(subprocess.Popen(command, **options))
        return self._started[-1]

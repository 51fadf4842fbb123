"""A machine for Kubernetes to run on, which `contain` makes of namespaces."""

import contextlib
import ctypes
import fcntl
import os
import platform
import shutil
import subprocess
from pathlib import Path

import psutil

from tests.support.processes import Process

ADDRESS = "192.0.2.1"
_FIRST_ID = 1_000_000
_ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin:/tools/conda/bin:/tools/debian/usr/sbin:/tools/debian/usr/bin:"
    "/tools/debian/sbin:/tools/debian/bin",
    "LD_LIBRARY_PATH": ":".join(f"/tools/debian{usr}/lib/{platform.machine()}-linux-gnu" for usr in ("/usr", "")),
    "HOME": "/tmp",
}


@contextlib.contextmanager
def open_node(folder):
    """Meanwhile this thread, and all that it starts, has the node's network and no other."""
    with contextlib.ExitStack() as stack:
        fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        for name in ("run", "logs"):
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in ("run/config", "run/var", "run/var/log", "run/var/volumes", "logs/pods", "kernels"):
            (folder / name).mkdir(parents=True, exist_ok=True)
            os.chown(folder / name, _FIRST_ID, _FIRST_ID)
        # Out of Ctrl-C's reach. It cleans up when its input closes, as that does even if this process is killed.
        container = subprocess.Popen(
            [Path(__file__).with_name("contain"), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_ENVIRONMENT | {"FIRST_ID": str(_FIRST_ID), "NODE_ADDRESS": ADDRESS},
            start_new_session=True,
        )
        stack.callback(container.communicate)
        assert container.stdout.readline() == b"ready\n", "The machine refused a step of making the node; see above."
        (unshare,) = psutil.Process(container.pid).children()
        (init,) = unshare.children()
        own_network = stack.enter_context(open("/proc/thread-self/ns/net"))
        with open(f"/proc/{init.pid}/ns/net") as network:
            _join(network)
        stack.callback(_join, own_network)
        yield Node(folder, init)


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns failed")


class Node:
    def __init__(self, folder, init):
        self.folder, self.init, self._daemons = folder, init, {}
        self.config, self.volumes = folder / "run/config", folder / "run/var/volumes"
        """The node's /config and /var/volumes."""
        namespaces = "--user", "--mount", "--net", "--pid", "--ipc", "--uts"
        variables = [f"{name}={value}" for name, value in _ENVIRONMENT.items()]
        self._enter = ["env", "-i", *variables, "nsenter", f"--target={init.pid}", *namespaces]

    def run(self, *command):
        done = subprocess.run([*self._enter, *command], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, program, *arguments):
        """It runs until the node ends, and writes to logs/PROGRAM.log."""
        self._daemons[program] = Process([*self._enter, program, *arguments], self.folder / "logs", program)

    def check_daemons(self):
        for program, daemon in self._daemons.items():
            assert daemon.popen.poll() is None, f"{program} ended:\n{daemon.log[-3000:]}"

    def keep_pod_logs(self):
        """The kubelet removes a Pod's logs with the Pod."""
        logs = self.folder / "logs"
        with contextlib.suppress(FileNotFoundError):
            for log in logs.glob("pods/*/*/*.log"):
                with contextlib.suppress(FileExistsError):
                    os.link(log, logs / f"{log.parts[-3].split('_')[1]}.{log.name}")

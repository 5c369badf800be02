"""A real Slurm of two nodes. Each host is a network namespace, so the nodes reach nothing but each other."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import alive, descendants, eventually

HOSTS = {"controller": "10.77.0.1", "node1": "10.77.0.11", "node2": "10.77.0.12"}
CLIENTS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue")
GRACE_SECONDS = 60

CONFIG = """\
ClusterName=test
SlurmctldHost={hostname}({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
# Like the usual proctrack/cgroup, it keeps a preemption's first SIGTERM from Ray's processes.
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
ReturnToService=2
MinJobAge=3600
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=200000 Gres=gpu:2
NodeName=node1 NodeAddr={node1}
NodeName=node2 NodeAddr={node2}
PartitionName=DEFAULT Nodes=ALL MaxTime=60 PriorityTier=1
PartitionName=main Default=YES GraceTime={grace}
PartitionName=small Nodes=node2
PartitionName=spot PreemptMode=CANCEL
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
"""
WHEN_CONNECTED = 'until ip address | grep -q 10.77; do sleep 0.1; done; ip link set lo up; "$@" & wait'


class Slurm:
    def __init__(self, folder, stack):
        self.folder, self.hosts, self._stack = folder, {}, stack
        self.environment = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
        }

    def __call__(self, *command):
        options = {"env": os.environ | self.environment, "cwd": self.folder, "text": True}
        return subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout.strip()

    def queue(self):
        return self("squeue", "--noheader", "--format=%i").split()

    def job_processes(self):
        """All that runs on the nodes but `slurmd` and the shell that started it."""
        found = alive(descendants(self.hosts["node1"].pid) | descendants(self.hosts["node2"].pid))
        return [process for process in found if "slurmd" not in _words(process)]

    def warn_of_the_limit(self, job):
        """Leave it three minutes at most, until Slurm next looks at the clock and sends its warning."""
        limit, folder = self("squeue", "--noheader", f"--job={job}", "--format=%l %Z").split(" ", 1)
        minutes = int(self("squeue", "--noheader", f"--job={job}", "--format=%M").split(":")[0])
        self("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes + 3}")
        eventually(Path(folder, "warned").exists)
        self("scontrol", "update", f"JobId={job}", f"TimeLimit={limit}")  # for the next allocation

    def start(self):
        folder, hostname = self.folder, socket.gethostname().partition(".")[0]
        for name in ("bin", "state"):
            (folder / name).mkdir()
        settings = CONFIG.format(folder=folder, hostname=hostname, grace=GRACE_SECONDS, **HOSTS)
        (folder / "slurm.conf").write_text(settings)
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        (folder / "munge.key").write_bytes(secrets.token_bytes(64))
        names = ("key-file", "socket", "pid-file", "seed-file")
        files = [f"--{name}={folder}/munge.{name.removesuffix('-file')}" for name in names]
        self._run("munge", "munged", "--foreground", "--force", *files)
        eventually((folder / "munge.socket").exists)
        self._host("controller", "slurmctld", "-D")
        self._ip(
            "controller", "link add switch up type bridge", f"address add {HOSTS['controller']}/24 dev switch"
        )
        for node in ("node1", "node2"):
            self._host(node, "slurmd", "-D", "-N", node)
            link = f"link add {node} up master switch type veth peer name eth0 netns {self.hosts[node].pid}"
            self._ip("controller", link)
            self._ip(node, "link set eth0 up", f"address add {HOSTS[node]}/24 dev eth0")
        for client in CLIENTS:
            enter = " ".join(self._enter("controller"))
            call = f'{shutil.which(client)} "$@"'
            script = f'#!/bin/sh\n[ -n "$SLURM_JOB_ID" ] && exec {call}\nexec {enter} {call}\n'
            (folder / "bin" / client).write_text(script)
            (folder / "bin" / client).chmod(0o755)
        eventually(lambda: self("sinfo", "--noheader", "--partition=main", "--format=%D %t") == "2 idle")

    def _host(self, name, *command):
        """Killing it ends all of its processes, as they have a namespace too."""
        apart = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        self.hosts[name] = self._run(name, *apart, "bash", "-c", WHEN_CONNECTED, "host", *command)
        eventually(lambda: descendants(self.hosts[name].pid))

    def _run(self, name, *command):
        environment = {"PATH": os.environ["PATH"], "SLURM_CONF": self.environment["SLURM_CONF"]}
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _ip(self, host, *commands):
        for command in commands:
            subprocess.run([*self._enter(host), "ip", *command.split()], check=True)

    def _enter(self, host):
        return ["nsenter", f"--net=/proc/{self.hosts[host].pid}/ns/net"]


def _words(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/cmdline").read_text().split("\0")
    return ["slurmd"]  # it has just ended


@contextlib.contextmanager
def slurm_cluster(folder):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip"))):
        pytest.fail("needs root, and `apt-get install slurmctld slurmd slurm-client munge iproute2`")
    with contextlib.ExitStack() as stack:
        cluster = Slurm(folder, stack)
        cluster.start()
        yield cluster

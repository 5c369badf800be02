"""A real Podman with storage of its own, on pretend machines: network namespaces that lead nowhere.

It needs root, and Debian's podman, runc, debootstrap and iproute2, with micromamba. It needs no image
registry. Images stay in .tools/podman, so a second run builds only the code's layer.
"""

import contextlib
import functools
import os
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import docker
from tests.support.processes import eventually

ROOT = Path(__file__).parents[2]
STATE = ROOT / ".tools" / "podman"
BASE = "localhost/omnigrpo-test-base"
TOOLS = ("podman", "runc", "debootstrap", "ip", "nsenter", "micromamba")
MACHINES = ("10.77.0.1", "10.77.0.2")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


@functools.cache
def settings():
    if (missing := [tool for tool in TOOLS if not shutil.which(tool)]) or os.geteuid():
        pytest.fail(f"needs root and {', '.join(TOOLS)}; missing: {missing or 'root'}")
    (STATE / "tmp").mkdir(parents=True, exist_ok=True)
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 20)  # a sandbox may not raise it
    (STATE / "containers.conf").write_text(
        f'[containers]\ndefault_ulimits = ["nofile={files}:{files}", "nproc=32768:32768"]\n'
        '[network]\nnetwork_backend = "netavark"\n'
        '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
    )
    (STATE / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{STATE}/storage"\nrunroot = "/run/omnigrpo-podman"\n'
    )
    return os.environ | {
        "CONTAINERS_CONF": str(STATE / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(STATE / "storage.conf"),
        "TMPDIR": str(STATE / "tmp"),
    }


def podman(*arguments):
    return run("podman", *arguments, env=settings())


def build(target, name, context=ROOT, file=ROOT / "docker/Dockerfile"):
    if not podman("images", "--quiet", BASE):
        _build_base()
    options = ["--network=host", "--pull-never", "--layers", f"--build-arg=BASE_IMAGE={BASE}"]
    podman("build", *options, f"--file={file}", f"--target={target}", f"--tag={name}", context)
    return name


def _build_base():
    """Like the default base: Debian, with Python 3.12 on its PATH. It trusts what this machine trusts."""
    with tempfile.TemporaryDirectory(dir=STATE / "tmp") as folder:
        root = Path(folder, "root")
        run("debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", root)
        python = ["--relocate-prefix=/opt/python", "--always-copy", "--channel=conda-forge", "python=3.12"]
        run("micromamba", "create", "--yes", f"--prefix={root}/opt/python", *python)
        certificates = "usr/local/share/ca-certificates"
        shutil.copytree(f"/{certificates}", root / certificates, dirs_exist_ok=True)
        run("chroot", root, "update-ca-certificates", env={"PATH": SYSTEM_PATH})
        run("tar", "--create", f"--directory={root}", f"--file={folder}/root.tar", ".")
        variables = [f"PATH=/opt/python/bin:{SYSTEM_PATH}", "PIP_CERT=/etc/ssl/certs/ca-certificates.crt"]
        podman("import", *(f"--change=ENV {variable}" for variable in variables), f"{folder}/root.tar", BASE)


@contextlib.contextmanager
def machines():
    """Two joined machines, each with an engine, whose addresses it yields. Inside, we are on the first."""
    names = [f"omnigrpo-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            run("ip", "netns", "add", name)
            stack.callback(run, "ip", "netns", "delete", name)
        run("ip", "-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", names[1])
        for name, address in zip(names, MACHINES, strict=True):
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                run("ip", "-n", name, "link", "set", link, "up")
        stack.enter_context(_inside(names[0]))
        stack.callback(podman, "rm", "--all", "--force", "--time=0")
        yield [stack.enter_context(_engine(*machine)) for machine in zip(names, MACHINES, strict=True)]


@contextlib.contextmanager
def _inside(namespace):
    with Path("/proc/thread-self/ns/net").open() as outside, Path("/run/netns", namespace).open() as inside:
        os.setns(inside, os.CLONE_NEWNET)
        try:
            yield
        finally:
            os.setns(outside, os.CLONE_NEWNET)


@contextlib.contextmanager
def _engine(namespace, host):
    address = f"tcp://{host}:2375"
    command = ["nsenter", f"--net=/run/netns/{namespace}", "podman", "system", "service", "--time=0", address]

    def answers():
        with contextlib.suppress(docker.errors.DockerException):
            return docker.DockerClient(address).ping()

    with subprocess.Popen(command, env=settings()) as service:
        try:
            eventually(answers)
            yield address
        finally:
            service.kill()


def containers():
    return podman("ps", "--all", "--format={{.Names}}").split()


def listeners():
    """Where this machine listens, but for its engine."""
    lines = run("ss", "--listening", "--tcp", "--numeric", "--no-header").splitlines()
    ends = {line.split()[3].rpartition(":") for line in lines}
    return {host.strip("[]").removeprefix("::ffff:") for host, _, port in ends if port != "2375"}

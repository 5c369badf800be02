import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.infra.jobs.runtime import JobError
from omnigrpo.infra.services import servers
from omnigrpo.infra.services.local_ray import LocalRay
from omnigrpo.infra.services.servers import Server
from omnigrpo.infra.services.service import Launch, Service, release, supervisor_of
from omnigrpo.infra.services.supervisor import LOG_BYTES
from tests.support.processes import addresses, alive, descendants, eventually

# Like Ray, it leaves a process in another session; and that one ignores SIGTERM.
SERVER = (
    "(setsid sh -c 'trap \"\" TERM; exec sleep 600' &); exec {python} -m http.server --bind 127.0.0.1 {port}"
)


def start(folder):
    def launch(port):
        return Launch(
            ["sh", "-c", f"cd {folder}; " + SERVER.format(python=sys.executable, port=port)], {}, 0.2
        )

    service = Service("files", folder, launch)
    service.wait_until(lambda: service.answers("/"))
    return service


def processes_of(folder):
    supervisor = supervisor_of(folder).find()
    return {supervisor} | descendants(supervisor.pid)


def test_users_share_a_server_and_the_last_one_ends_all_its_processes(tmp_path):
    first, second = start(tmp_path), start(tmp_path)
    processes = processes_of(tmp_path)
    assert (first.url, len(processes)) == (second.url, 3)
    release(first)
    assert second.answers("/")
    release(second)
    assert alive(processes) == []


def test_a_server_receives_sigint_even_if_its_user_ignores_it(tmp_path):
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        service = start(tmp_path)
    finally:
        signal.signal(signal.SIGINT, before)
    [server] = [process for process in supervisor_of(tmp_path).find().children() if process.net_connections()]
    server.send_signal(signal.SIGINT)
    eventually(lambda: not alive([server]), 10)
    release(service)


def test_nothing_is_left_when_the_user_is_killed(tmp_path):
    program = (
        "import pathlib, sys; from tests.infra.test_services import start;"
        "start(pathlib.Path(sys.argv[1])); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as user:
        user.stdout.readline()
        processes = processes_of(tmp_path)
        user.kill()
    eventually(lambda: not alive(processes))


def test_a_server_that_dies_at_start_shows_its_log(tmp_path):
    service = Service("broken", tmp_path, lambda port: Launch(["sh", "-c", "echo no database; exit 1"]))
    with pytest.raises(OSError, match=r"no database\nThe server ended with code 1"):
        service.wait_until(lambda: False)
    release(service)


def test_a_servers_log_is_bounded_and_keeps_its_end(tmp_path):
    flood = f"yes locked | head -c {3 * LOG_BYTES}; echo before; read _ < go; echo after; sleep 600"
    os.mkfifo(tmp_path / "go")
    service = Service("loud", tmp_path, lambda port: Launch(["sh", "-c", flood], {}, 0.2, cwd=tmp_path))
    older = tmp_path / "server.log.1"
    try:
        eventually(lambda: older.exists() and older.read_text().endswith("before\n"), 30)
        (tmp_path / "go").write_text("\n")
        eventually(lambda: service.log_file.read_text() == "after\n", 10)
    finally:
        release(service)
    assert older.stat().st_size == LOG_BYTES


def test_a_second_host_of_a_home_is_refused_its_server_until_the_first_has_ended(tmp_path, monkeypatch):
    def launch(state, port):
        return Launch([sys.executable, "-m", "http.server", "--bind=127.0.0.1", str(port)], cwd=state)

    def join_on(host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return server.join()

    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path))
    monkeypatch.setattr(servers, "WAIT_SECONDS", 0.3)
    server = Server("mlflow", "MLFLOW_TRACKING_URI", "", launch)
    first = join_on("login-1")
    try:
        (server.state / "health").touch()  # the first start is under way
        with pytest.raises(UserError, match=r"running on login-1.*MLFLOW_TRACKING_URI"):
            join_on("login-2")
        server.wait(first)
    finally:
        release(first)
    second = join_on("login-2")
    server.wait(second)
    release(second)


def test_an_embedded_ray_that_cannot_start_gives_rays_own_error(monkeypatch):
    monkeypatch.setenv("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", "1")
    cluster = LocalRay()
    with pytest.raises(JobError, match=r"(?s)Ray did not start.*cap object store memory usage at 1 bytes"):
        eventually(lambda: not cluster.is_running())
        cluster.wait()
    cluster.stop()


@pytest.fixture
def ray_processes(ray_cluster):
    return {
        process.name(): process
        for head in alive(psutil.Process().children(recursive=True))
        if "omnigrpo.infra.ray_node" in head.cmdline()[:4]
        for process in alive(head.children(recursive=True))
    }


def test_embedded_ray_is_on_loopback_only(ray_processes):
    assert {"gcs_server", "raylet"} <= ray_processes.keys()
    assert addresses(ray_processes.values()) == {"127.0.0.1"}


def test_the_patch_to_rays_process_start_still_applies(ray_processes):
    modules = {
        process.cmdline()[0].split("-")[2]
        for name, process in ray_processes.items()
        if "ray-dashboard" in name
    }
    assert modules == {"JobHead", "NodeHead"}
    assert ray_processes["raylet"].environ()["HOME"] == os.environ["HOME"]
    dashboard = next(
        process for process in ray_processes.values() if "JobHead" in process.cmdline()[0]
    ).parent()
    assert os.path.exists(dashboard.environ()["HOME"] + "/ray_bootstrap_config.yaml")  # noqa: PTH110


def test_embedded_ray_refuses_a_wrong_token(ray_cluster, monkeypatch):
    from omnigrpo.infra.runtimes.ray_jobs import RayJobs

    monkeypatch.delenv("RAY_ADDRESS")
    with pytest.raises(UserError, match="wants a token"):
        RayJobs(ray_cluster.jobs_url, token="wrong").attach("job")

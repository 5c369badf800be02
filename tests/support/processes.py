"""Watching the processes that a test started."""

import contextlib
import ipaddress
import time

import psutil


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


def descendants(pid):
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def alive(processes):
    living = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def addresses(processes):
    """Every address that they listen on or are connected to."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            for socket in process.net_connections("tcp"):
                if socket.raddr or socket.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address((socket.raddr or socket.laddr).ip)
                    found.add(str(address.ipv4_mapped or address) if address.version == 6 else str(address))
    return found

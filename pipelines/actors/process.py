"""What an actor sets before it touches a device."""

import os

import torch


def take_devices(gpus: str, threads: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    # Ray allows an actor one thread per reserved CPU, but trainer and engine take turns on all the cores.
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)

"""The probes that only a verification runs: its device, the exact round trip, and plain `vllm serve`."""

import base64
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

from omnigrpo.core.checkpoints.convert import differing_tensors, hub_weights
from omnigrpo.core.data.synthetic import QUESTION, draw_scene
from omnigrpo.core.devices import resolve_dtype
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import IMAGE_PLACEHOLDER, Example
from omnigrpo.core.families.blockwise import load_blockwise
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.families.registry import load_family
from omnigrpo.core.groups import Completion
from omnigrpo.core.hub.folder import HubWeights
from omnigrpo.core.images import png_file
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import weight_precision
from omnigrpo.core.rollouts.engines.vllm.options import WITHOUT_NVCC
from omnigrpo.core.verification.card import Metrics
from omnigrpo.core.verification.setup import CPU

_CONTEXT = 2048
_NEW_TOKENS = 8
_TIMEOUT_SECONDS = 3600


def describe_machine(recipe: Recipe) -> dict[str, str]:
    software = ", ".join(f"{name} {version(name)}" for name in ("torch", "megatron-core", "transformers"))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else CPU
    return {"device": device, "software": f"{software}, {recipe.generation.chosen_engine} generation"}


def check_round_trip(source: Path, exported: Path) -> Metrics:
    """Check that two Hugging Face folders hold the same tensors, bit for bit."""
    family = load_family(source)
    before, after = (hub_weights(HubWeights(folder), family) for folder in (source, exported))
    if differing := differing_tensors(before, after):
        raise UserError(f"{len(differing)} tensors did not come back the same, such as {differing[0]}.")
    return {"equal_tensors": len(before.shapes)}


def check_serving(folder: Path, recipe: Recipe) -> Metrics:
    """Check that an export answers in `vllm serve`, without our patches, as it does in transformers."""
    dtype = resolve_dtype(weight_precision(recipe.train.precision))
    processor, example = Processor(folder, recipe.model), Example("serve", QUESTION, "")
    if processor.family.tower:
        picture = png_file(draw_scene(12, 512, random.Random(0)).crop((0, 0, 512, 128)))  # narrow: few tiles
        example = Example("serve", IMAGE_PLACEHOLDER + QUESTION, "", (picture,))
    with _server(folder, recipe, dtype) as client:
        reply = client.post("/v1/chat/completions", json=_request(example))
    if reply.is_error:
        raise UserError(f"`vllm serve` refused a question: {reply.text[:300]}")
    prompt = processor.encode(example)
    if tuple(reply.json()["prompt_token_ids"]) != prompt.token_ids:
        raise UserError("`vllm serve` makes other tokens of a prompt than the trainer does.")
    [choice] = reply.json()["choices"]
    logprobs = tuple(token["logprob"] for token in choice["logprobs"]["content"])
    weights = HubWeights(folder)
    model = load_blockwise(processor.family, weights.shapes, weights.read, dtype)
    with torch.no_grad():
        wanted = reference_logprobs(model, prompt, Completion(tuple(choice["token_ids"]), logprobs, "stop"))
    tmpe = float((wanted.cpu() - torch.tensor(logprobs)).abs().exp().mean())
    if not tmpe <= recipe.train.watchdog.tmpe:
        raise UserError(f"`vllm serve` and transformers disagree: TMPE {tmpe:.3f}, over train.watchdog.tmpe.")
    return {"tokens": len(logprobs), "tmpe": tmpe}


def _request(example: Example) -> dict[str, Any]:
    urls = ["data:image/png;base64," + base64.b64encode(it.data).decode() for it in example.images]
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    content += [{"type": "text", "text": QUESTION}]
    return {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": _NEW_TOKENS,
        "temperature": 0,
        "logprobs": True,
        "return_token_ids": True,
    }


@contextlib.contextmanager
def _server(folder: Path, recipe: Recipe, dtype: torch.dtype) -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory() as scratch:
        socket = Path(scratch, "socket")
        options, variables = _launch(recipe, Path(scratch))
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), f"--uds={socket}"]
        command += [f"--dtype={str(dtype).removeprefix('torch.')}", f"--max-model-len={_CONTEXT}", *options]
        server = subprocess.Popen(command, env=os.environ | variables)
        transport = httpx.HTTPTransport(uds=str(socket))
        try:
            with httpx.Client(
                transport=transport, base_url="http://localhost", timeout=_TIMEOUT_SECONDS, trust_env=False
            ) as client:
                _wait_for(server, client)
                yield client
        finally:
            _kill(server)


def _launch(recipe: Recipe, scratch: Path) -> tuple[list[str], dict[str, str]]:
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if torch.cuda.is_available():
        return [*_gpu_flags(recipe), "--gdn-prefill-backend=triton"], variables | WITHOUT_NVCC
    # The CPU build is installed under another name, and its command looks its version up under this one.
    (alias := scratch / "vllm-0.dist-info").mkdir()
    (alias / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
    path = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
    cache = int(recipe.generation.cpu_cache_gib * 2**30)
    options = ["--enforce-eager", "--skip-mm-profiling", f"--kv-cache-memory-bytes={cache}"]
    return options, variables | {"PYTHONPATH": path, "TORCHDYNAMO_DISABLE": "1"}


def _gpu_flags(recipe: Recipe) -> list[str]:
    if not recipe.cluster.share_gpus:
        return [f"--tensor-parallel-size={min(recipe.generation.tp, recipe.cluster.gpus_per_node)}"]
    # Plain vLLM cannot put two ranks on one GPU, or measure memory that others use too.
    share = recipe.generation.gpu_memory_fraction
    cache = int(share * torch.cuda.get_device_properties().total_memory)
    return [f"--gpu-memory-utilization={share}", f"--kv-cache-memory-bytes={cache}", "--max-num-seqs=32"]


def _wait_for(server: subprocess.Popen[bytes], client: httpx.Client) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.5)
    raise RuntimeError("`vllm serve` did not start.")


def _kill(server: subprocess.Popen[bytes]) -> None:
    """Kill the server and its workers, and wait for them, as transformers needs their memory."""
    if server.poll() is not None:
        return
    processes = [parent := psutil.Process(server.pid), *parent.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    server.wait()
    psutil.wait_procs(processes, timeout=30)

"""A plain `vllm serve` on the CPU."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

OPTIONS = "--dtype float32 --max-model-len 512 --enforce-eager --kv-cache-memory-bytes 100000000"


@contextlib.contextmanager
def vllm_serve(model, scratch, *options):
    # The CPU build is installed under another name, and its command looks its version up under this one.
    (alias := scratch / "vllm-0.dist-info").mkdir()
    (alias / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
    server = subprocess.Popen(
        [Path(sys.executable).with_name("vllm"), "serve", model, *OPTIONS.split(), *options],
        env=os.environ | {"TORCHDYNAMO_DISABLE": "1", "PYTHONPATH": str(scratch)},
        start_new_session=True,
    )
    try:
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()

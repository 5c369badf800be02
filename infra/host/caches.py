"""Moves the libraries' caches to a scratch folder where a node cannot write to them.

A job inherits its cache variables from the flow's host. In a container, or on a node whose home is
read-only, they may name folders that cannot be made.
"""

import os
import tempfile
from pathlib import Path

# Each of these is somewhere under HOME when it is unset.
ROOTS = (
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
    "TRITON_HOME",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
)
# Each of these follows one of the above, or /tmp, when it is unset.
OVERRIDES = (
    "HF_ASSETS_CACHE",
    "HF_DATASETS_CACHE",
    "HF_HOME",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
    "TMPDIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCH_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "VLLM_CONFIG_ROOT",
)


def writable_caches(scratch: Path) -> dict[str, str]:
    """Return the variables that move each unwritable cache into `scratch`."""
    folders = {name: os.environ.get(name) or "~" for name in ROOTS}
    folders |= {name: os.environ[name] for name in OVERRIDES if os.environ.get(name)}
    moved = {name: scratch / name.lower() for name, folder in folders.items() if not _is_writable(folder)}
    if not moved:
        return {}
    from huggingface_hub import constants

    for folder in moved.values():
        folder.mkdir()
    # Downloaded models and the hub's token are still read from their old place.
    kept = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_TOKEN_PATH": constants.HF_TOKEN_PATH}
    return kept | {name: str(folder) for name, folder in moved.items()}


def _is_writable(folder: str) -> bool:
    try:
        (path := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        return False
    return True

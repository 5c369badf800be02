"""Checks that the model, the data, the rewards and the publishing location exist. It reads nothing large."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from omnigrpo.core.checkpoints.megatron_bridge import find_iteration
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data import synthetic
from omnigrpo.core.data.layouts.detect import DataLayout
from omnigrpo.core.data.source import HUB_ID, open_source, pin_sources
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor_files import chat_template, check_processor_files
from omnigrpo.core.families.registry import RANDOM_PREFIX, family_of, load_family, random_config, read_config
from omnigrpo.core.hub.folder import HubWeights, weight_files
from omnigrpo.core.planning import released
from omnigrpo.core.recipes.data import DataSettings
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.host.secrets import load_secret_blocks
from omnigrpo.infra.mlflow.model_uris import REGISTRY_SCHEME, is_remote, location
from omnigrpo.infra.services.servers import SERVERS, servers
from omnigrpo.infra.storage.s3 import Prefix
from omnigrpo.tasks.preflight.findings import Findings, Probe, collecting_errors
from omnigrpo.tasks.stages.keys import publish_root


def data_sources(data: DataSettings) -> list[str]:
    return list(dict.fromkeys([data.source, *data.mix, *data.held_out.values()]))


def secrets_probe() -> Probe:
    """Return the probe that loads Prefect's Secret blocks. It runs first, as the others need credentials."""

    def ask() -> Findings:
        found = Findings()
        with collecting_errors(found.warnings):
            load_secret_blocks()
        return found

    return Probe("prefect", ask, Findings(warnings=["Prefect's Secret blocks were not read in time."]))


def model_probe(settings: ModelSettings, is_prompted: bool = True) -> Probe:
    timed_out = f"model.source: {settings.source} did not answer in time. Check the connection."
    ask = partial(_ask_model, settings, is_prompted)
    return Probe(_client_for(settings.source), ask, _without_model(settings, timed_out))


def data_probes(data: DataSettings) -> list[Probe]:
    return [
        Probe(_client_for(source), partial(_ask_data, source, data), _data_timeout(source))
        for source in data_sources(data)
    ]


def publish_probe(recipe: Recipe) -> Probe:
    def ask() -> Findings:
        found = Findings()
        with collecting_errors(found.problems):
            location(f"{root}/KEY").check_writable()
        return found

    root = publish_root(recipe)
    timed_out = f"publish.uri: {root} did not answer in time. Check it, and AWS_ENDPOINT_URL for a bucket."
    return Probe("s3" if root.startswith("s3://") else "disk", ask, Findings([timed_out]))


def _client_for(source: str) -> str:
    if is_remote(source):
        return "s3"
    return "hub" if _is_hub_id(source) else "disk"


def _is_hub_id(source: str) -> bool:
    return bool(HUB_ID.fullmatch(source))  # a path that exists was made absolute as the recipe loaded


def _ask_model(settings: ModelSettings, is_prompted: bool) -> Findings:
    if settings.source.startswith(REGISTRY_SCHEME) and not SERVERS["mlflow"].ui_address:
        return Findings(warnings=[f"{settings.source} was not looked up, as MLflow is not running."])
    found, failures = Findings(), list[str]()
    with collecting_errors(failures), _briefly_if_released(settings.source):
        found.model = family_of(_config(settings, is_prompted, found))
    if failures:
        found.add(_without_model(settings, failures[0]))
    return found


def _without_model(settings: ModelSettings, cause: str) -> Findings:
    if known := released.MODELS.get(settings.source):
        return Findings(missing_here=[cause], model=known)
    return Findings([cause])


@contextmanager
def _briefly_if_released(source: str) -> Iterator[None]:
    """Shorten the hub's error for a released model or data set, whose name is known to be right."""
    try:
        yield
    except UserError as error:
        if source not in (*released.MODELS, *released.DATA_SETS) or not (cause := error.__context__):
            raise
        words = str(cause.__cause__ or cause).split(" for url")[0].strip().partition("\n")[0]
        raise UserError(
            f"The hub did not serve {source} ({words}). Check the network and HF_TOKEN."
        ) from None


def _config(settings: ModelSettings, is_prompted: bool, found: Findings) -> dict[str, Any]:
    needs_template = settings.thinking is not None or settings.reasoning_effort
    if settings.source.startswith(RANDOM_PREFIX) and not needs_template:  # its files need torch
        return random_config(settings.source.removeprefix(RANDOM_PREFIX))
    if is_remote(settings.source):
        return _published_config(settings.source)
    folder = Path(settings.source)
    if (folder / "config.json").is_file() and not find_iteration(folder):
        config = read_config(folder)
        with collecting_errors(found.missing_here):  # a config is enough to plan with
            weight_files(folder)
            with collecting_errors(found.problems):
                HubWeights(folder)
                _check_files(folder, settings, is_prompted)
        return config
    folder = resolve_model(settings).metadata_folder()
    with collecting_errors(found.problems):
        _check_files(folder, settings, is_prompted)
    return read_config(folder)


def _check_files(folder: Path, settings: ModelSettings, is_prompted: bool) -> None:
    check_processor_files(folder, load_family(folder))
    if is_prompted:
        chat_template(folder, settings)


def _published_config(model: str) -> dict[str, Any]:
    if model.startswith(REGISTRY_SCHEME):
        with servers("mlflow"):
            from omnigrpo.infra.mlflow.registry import look_up

            model = look_up(model.removeprefix(REGISTRY_SCHEME))[0]
    if (source := location(model)).read_manifest() is None:
        raise UserError(f"There is no published model at {model}. Give the location that a run printed.")
    with tempfile.TemporaryDirectory() as scratch:
        source.download("config.json", Path(scratch) / "config.json")
        return read_config(Path(scratch))


def _ask_data(source: str, data: DataSettings) -> Findings:
    found = Findings()
    failures = found.missing_here if source in released.DATA_SETS else found.problems
    with collecting_errors(failures), _briefly_if_released(source):
        if source.startswith("s3://"):
            _require_objects(Prefix(source))
        elif source != synthetic.SOURCE:
            pinned = pin_sources(DataSettings(source=source)).source
            if Path(pinned).is_absolute():
                _read_a_row(open_source(pinned, data, None, scratch=Path()))
    return found


def _read_a_row(layout: DataLayout) -> None:
    """Read a table's first row, which reveals a wrong header or encoding."""
    if layout.name == "table":
        next(layout.parts[0].read(), None)


def _require_objects(prefix: Prefix) -> None:
    with prefix.refusing_errors():
        page = prefix.client.list_objects_v2(Bucket=prefix.bucket, Prefix=prefix.key().rstrip("/"), MaxKeys=1)
    if not page.get("Contents"):
        raise UserError(f"There is nothing under {prefix.uri}. Check the prefix.")


def _data_timeout(source: str) -> Findings:
    if _client_for(source) == "disk":
        return Findings(warnings=[f"The layout of {source} was not checked: reading it took too long."])
    timed_out = [f"The data at {source} did not answer in time. Check the connection."]
    return Findings(missing_here=timed_out) if source in released.DATA_SETS else Findings(timed_out)

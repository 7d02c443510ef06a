"""Fetches a model's files from the Hugging Face Hub into its usual cache: by name, since mirrors have no lists."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

import httpx
import huggingface_hub as hub
from huggingface_hub import errors

from everkernel._errors import HubUnreachableError, UserError

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_THREADS = 8
# How long a model that can run already waits for the Hub's first answer, and then for its small files.
_ANSWER_SECONDS, _FETCH_SECONDS = 2, 10
# What a proxy or a gateway says when it has no way to the Hub.
_NO_WAY = (
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
    HTTPStatus.NETWORK_AUTHENTICATION_REQUIRED,
)
_NETWORK_ERRORS = (
    httpx.NetworkError,
    httpx.TimeoutException,
    httpx.ProxyError,
    httpx.RemoteProtocolError,
    errors.OfflineModeIsEnabled,
)
# Its transfer of large files fails with a plain RuntimeError, and a proxy that it cannot use with the last two.
_CLIENT_ERRORS = (errors.OfflineModeIsEnabled, httpx.HTTPError, httpx.InvalidURL, RuntimeError, ImportError, ValueError)

_Item = TypeVar("_Item")


class HubModel:
    """A `folder` is a snapshot in the cache. It is named after its commit, so all its files belong together."""

    def __init__(self, name: str) -> None:
        self._name = name
        # The file that a snapshot is sure to have.
        self._config = _CONFIG

    def cached_folder(self) -> Path | None:
        for file in (_CONFIG, _ADAPTER_CONFIG):
            with self._explained():
                config = hub.try_to_load_from_cache(self._name, file)
            if isinstance(config, str):
                self._config = file
                return Path(config).parent
        return None

    def all_cached_folders(self) -> list[Path]:
        """The newest first."""
        snapshots = Path(hub.constants.HF_HUB_CACHE, f"models--{self._name.replace('/', '--')}", "snapshots")
        return sorted(snapshots.glob("*"), key=lambda folder: folder.stat().st_mtime, reverse=True)

    def latest_folder(self) -> Path | None:
        """Fetches the newest config.json, or else the config of an adapter, if there is either."""
        with self._explained():
            try:
                return self._latest_with(_CONFIG)
            except errors.HfHubHTTPError as error:
                if _status(error) != HTTPStatus.NOT_FOUND:
                    raise
                with contextlib.suppress(errors.HfHubHTTPError):
                    return self._latest_with(_ADAPTER_CONFIG)
                if not isinstance(error, errors.RemoteEntryNotFoundError):
                    raise
                return None

    def fetch(self, folder: Path, files: Iterable[str]) -> None:
        """Fetches those of `files` that the model has."""
        unknown = self._unknown(folder, files)
        with self._explained():
            _in_parallel(lambda file: self._fetch_file(folder, file), unknown)

    def fetch_if_quick(self, folder: Path, files: Iterable[str]) -> bool:
        """Like `fetch`, but gives up soon, and then returns False."""
        if unknown := [file for file in self._unknown(folder, files) if not _absence_marker(folder, file).exists()]:
            try:
                _in_parallel(self._probe, [folder.name], _ANSWER_SECONDS)
                _in_parallel(lambda file: self._fetch_file(folder, file), unknown, _FETCH_SECONDS)
            except Exception:  # No failure of the client may keep a cached model from running.
                return False
        return True

    def list_files(self, folder: Path | None) -> list[str] | None:
        """None if the server has no list."""
        with self._explained():
            try:
                return hub.list_repo_files(self._name, revision=None if folder is None else folder.name)
            except (errors.HfHubHTTPError, json.JSONDecodeError):
                return None

    def _latest_with(self, config: str) -> Path:
        self._config = config
        self._probe(revision=None)
        return Path(hub.hf_hub_download(self._name, config)).parent

    def _probe(self, revision: str | None) -> None:
        """Sees that it is a Hub that answers. Without a network this fails at once, while a download keeps trying."""
        url = hub.hf_hub_url(self._name, self._config, revision=revision)
        if hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT).commit_hash is None:
            raise self._unreachable("something else answers in its place, such as a login page")

    def _unknown(self, folder: Path, files: Iterable[str]) -> list[str]:
        """Those that are neither in the cache nor known to be absent from the model."""
        return [file for file in files if hub.try_to_load_from_cache(self._name, file, revision=folder.name) is None]

    def _fetch_file(self, folder: Path, file: str) -> None:
        try:
            hub.hf_hub_download(self._name, file, revision=folder.name)
        except errors.RemoteEntryNotFoundError:
            return
        except errors.LocalEntryNotFoundError as error:
            if _status(error.__cause__) != HTTPStatus.NOT_FOUND:
                raise
            # The client remembers an absent file only if the 404 has the Hub's own headers, which mirrors drop.
            marker = _absence_marker(folder, file)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def _unreachable(self, cause: str) -> HubUnreachableError:
        return HubUnreachableError(
            f"{self._name} is not all on this machine, and the Hugging Face Hub is out of reach ({cause}). "
            "Check the network, or give the model as a folder."
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.HFValidationError as error:
            raise UserError(
                f"'{self._name}' is neither a folder nor a Hugging Face id, which reads owner/model."
            ) from error
        except errors.LocalEntryNotFoundError as error:
            raise self._explain(error.__cause__ or error) from error
        except _CLIENT_ERRORS as error:
            raise self._explain(error) from error

    def _explain(self, error: BaseException) -> UserError:
        name, status = self._name, _status(error)
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, errors.GatedRepoError):
            return UserError(
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then log in with "
                "`hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RepositoryNotFoundError) or status == HTTPStatus.NOT_FOUND:
            return UserError(
                f"'{name}' is no folder, and {hub.constants.ENDPOINT} has no model of that name. Check the spelling; "
                "for a private model, log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, _NETWORK_ERRORS) or status in _NO_WAY:
            return self._unreachable(cause)
        return UserError(f"{hub.constants.ENDPOINT} did not send {name} ({cause}).")


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _absence_marker(folder: Path, file: str) -> Path:
    return folder.parent.parent / ".everkernel_absent" / folder.name / file.replace("/", "--")


def _in_parallel(work: Callable[[_Item], None], items: list[_Item], seconds: float | None = None) -> None:
    # Unlike an executor, this pool never waits for a thread that hangs: not after Ctrl-C, and not at exit.
    if items:
        with ThreadPool(min(len(items), _THREADS)) as pool:
            pool.map_async(work, items, chunksize=1).get(seconds)

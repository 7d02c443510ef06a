"""Finds a checkpoint's folder, here or on the Hugging Face Hub, and reads its JSON files."""

import glob
import json
from pathlib import Path
from typing import Any

from everkernel._errors import HubUnreachableError, UserError

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
]


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} is damaged: it holds no JSON object. Download it again.")
    return value


class Checkpoint:
    """A model's folder. From the Hub it comes without the weights, so that a mistake shows before the long download."""

    def __init__(self, name: str) -> None:
        self._hub_id = None if Path(name).is_dir() else name
        self.folder = Path(name) if self._hub_id is None else _download(name, _SMALL_FILES)

    def fetch_weights(self) -> None:
        """Leaves other formats, and other copies of the weights, on the Hub."""
        if self._hub_id is None:
            return
        shards = read_json(self.folder / _INDEX).get("weight_map")
        files = {str(file) for file in shards.values()} if isinstance(shards, dict) else {"model.safetensors"}
        if not all((self.folder / file).exists() for file in files):
            # The folder is named after its commit, so the weights belong to the files that are there.
            _download(self._hub_id, sorted(files), revision=self.folder.name)


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    # Importing the Hub's client takes longer than loading a small model from a folder.
    import httpx
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Stays away when the small files are in the cache already."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1 if revision is None else 0})  # type: ignore[no-untyped-call]

    patterns = [glob.escape(file) for file in files]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=Bar))
    except errors.HFValidationError as error:
        raise UserError(f"'{name}' is neither a folder nor a Hugging Face id, which reads owner/model.") from error
    except errors.GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then log in with `hf auth login` "
            "or set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"'{name}' is no folder, and the Hugging Face Hub has no model of that name. Check the spelling; "
            "for a private model, log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise HubUnreachableError(
            f"{name} is not all on this machine, and the Hugging Face Hub is out of reach ({cause}). "
            "Check the network, or give --model a folder."
        ) from error

"""Finds a checkpoint's folder, here or on the Hugging Face Hub, and reads its JSON files."""

import contextlib
import fnmatch
import glob
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from everkernel._errors import HubUnreachableError, UserError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "processor_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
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


def _refuse_other_formats(name: str, files: list[str]) -> None:
    if any(file.endswith(".safetensors") for file in files):
        return
    if any(file.endswith(".gguf") for file in files):
        raise UserError(f"{name} is in GGUF, and only safetensors are read. Use the model that it was converted from.")
    if any(re.search(r"model.*\.bin$|\.(pt|pth|ckpt)$", file) for file in files):
        raise UserError(
            f"{name} has its weights only in PyTorch's pickle files (.bin, .pt), which can run code when they are "
            "read. Use a version in safetensors, or load this one in transformers and call save_pretrained."
        )


def _choose_weights(files: list[str]) -> str | None:
    """The file of weights, or their index. Quantisers choose names of their own."""
    names = [file for file in files if "/" not in file and file != "adapter_model.safetensors"]
    for pattern in _WEIGHTS, _INDEX, "*.safetensors.index.json", "*.safetensors":
        if found := fnmatch.filter(names, pattern):
            return found[0] if len(found) == 1 else None
    return None


def _snapshot(folder: Path) -> Path:
    """The folder itself, unless it is a model's whole entry in the Hugging Face cache."""
    branch = folder / "refs" / "main"
    if (folder / "config.json").exists() or not branch.is_file():
        return folder
    return folder / "snapshots" / branch.read_text(errors="replace").strip()


class Checkpoint:
    """A model's folder. From the Hub it comes without the weights, so that a mistake shows before the long download."""

    def __init__(self, name: str) -> None:
        if Path(name).is_file():
            _refuse_other_formats(name, [Path(name).name])
            raise UserError(f"{name} is a file. Give the folder with config.json and the safetensors files.")
        self._name, self._on_hub = name, not Path(name).is_dir()
        self.folder = _download(name, _SMALL_FILES) if self._on_hub else _snapshot(Path(name))
        if not (self.folder / "tokenizer.json").exists():
            # Getting a tokenizer would not help with these.
            _refuse_other_formats(name, self._files())

    def fetch_weights(self) -> None:
        """Leaves other formats, and other copies of the weights, on the Hub."""
        if not self._on_hub:
            return
        named = read_json(self.folder / "config.json").get("transformers_weights")
        if isinstance(named, str):
            if self._fetch(named):
                return
            raise UserError(
                f"{self._name} lacks all or part of {named}, which its config.json gives as transformers_weights. "
                "Get the model with `hf download`, correct that setting and give its folder."
            )
        # Usually there is no need to ask what the Hub has, and so none for a network once the files are here.
        if self._fetch(_choose_weights([file.name for file in self.folder.iterdir()]) or _WEIGHTS):
            return
        files = self._files()
        _refuse_other_formats(self._name, files)
        weights = _choose_weights(files)
        if weights is None or not self._fetch(weights):
            raise UserError(
                f"{self._name} does not have one complete set of safetensors weights. If it has several, get one with "
                "`hf download` and give its folder."
            )

    def _fetch(self, weights: str) -> bool:
        """A file of weights, or an index and its shards. Returns whether the Hub had them."""
        if not self._fetch_files({weights}):
            return False
        shards = read_json(self.folder / weights).get("weight_map") if weights.endswith(".json") else None
        return not isinstance(shards, dict) or self._fetch_files({str(file) for file in shards.values()})

    def _fetch_files(self, files: set[str]) -> bool:
        if not all((self.folder / file).exists() for file in files):
            # The folder is named after its commit, so the weights belong to the files that are there.
            _download(self._name, sorted(files), revision=self.folder.name)
        return all((self.folder / file).exists() for file in files)

    def _files(self) -> list[str]:
        if not self._on_hub:
            return [file.name for file in self.folder.iterdir()]
        from huggingface_hub import list_repo_files

        with _explaining_the_hub(self._name):
            return list_repo_files(self._name, revision=self.folder.name)


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    # Importing the Hub's client takes longer than loading a small model from a folder.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Stays away when the small files are in the cache already."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1 if revision is None else 0})  # type: ignore[no-untyped-call]

    patterns = [glob.escape(file) for file in files]
    with _explaining_the_hub(name):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=Bar))


@contextlib.contextmanager
def _explaining_the_hub(name: str) -> Iterator[None]:
    import httpx
    from huggingface_hub import errors

    try:
        yield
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

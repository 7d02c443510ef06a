"""Finds the drafter that a name stands for: a folder, a preset or a model on the Hub."""

import os
from pathlib import Path

from everkernel._checkpoint import Checkpoint
from everkernel._model import Model
from everkernel._tasks import PathLike


class DraftSource:
    """Like a Checkpoint, it comes without its weights at first."""

    def __init__(self, name: PathLike | None, draft_tokens: int | None) -> None:
        self._name = "" if draft_tokens == 0 else None if name is None else os.fsdecode(name)
        self._checkpoint: Checkpoint | None = None
        if self._name and (Path(self._name).is_dir() or self._name not in Model.presets() + Model.drafter_presets()):
            self._checkpoint = Checkpoint(self._name, needs_tokenizer=False)

    def fetch(self) -> PathLike | None:
        """For the option `draft` of `Model.load`."""
        if self._checkpoint is None:
            return self._name
        self._checkpoint.fetch_weights()
        return self._checkpoint.folder

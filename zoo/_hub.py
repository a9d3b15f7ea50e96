"""Files from a folder or from the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from zoo._errors import UsageError
from zoo._storage import local_path


class Repository:
    """A folder, or a model on the hub, from which files are fetched as they are needed."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None):
        self.name, self.revision = str(local_path(name)), revision
        self.local = Path(self.name).is_dir()
        on_hub = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
        if not self.local and (not on_hub or Path(self.name).exists()):
            raise UsageError(f"{name} is not a folder. Give one with a config.json, or a hub name.")

    def find(self, file: str) -> Path | None:
        if self.local:
            return path if (path := Path(self.name) / file).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and file != "config.json":
                return None  # offline, and not among the cached files
            raise UsageError(
                f"{self.name} is not a folder, and the Hugging Face hub did not give its {file}: "
                f"{str(error).splitlines()[0]}\nCheck the name, the network and `hf auth login`."
            ) from error

    def need(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            where = "" if self.local else " is not a folder, and on the Hugging Face hub it"
            raise UsageError(f"{self.name}{where} has no {file}.")
        return path

    def json(self, file: str) -> dict[str, Any]:
        try:
            found = json.loads(self.need(file).read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise UsageError(f"{file} in {self.name} is not valid JSON: {error}") from error
        if not isinstance(found, dict):
            raise UsageError(f"{file} in {self.name} must hold a JSON object.")
        return found

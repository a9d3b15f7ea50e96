"""Files from a folder or from the Hugging Face hub."""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from zoo._base.errors import UsageError, warn
from zoo._base.json import read_json
from zoo._base.staging import current
from zoo._base.storage import absolute, in_bucket, path_of, readable

ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class UnavailableError(UsageError):
    """The hub did not say whether it has a file."""


class Repository:
    """A folder, or a model on the hub, from which files are fetched as they are needed."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None):
        self.name, self.revision = str(path_of(name)), revision
        self.local = path_of(name).is_dir()  # or in a bucket
        on_hub = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
        if not self.local and (not on_hub or Path(self.name).exists()):
            raise UsageError(f"{name} is not a folder. Give one with a config.json, or a hub name.")

    def find(self, file: str, is_decisive: bool = False) -> Path | None:
        """Offline, a file that is unknown to the cache counts as absent, unless `is_decisive`."""
        if self.local:
            path = current(path_of(self.name), file)
            return None if path is None else readable(path)
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            # The hub's client raises one error for an outage, for being offline, and for a
            # mirror's bare 404. Its cause tells them apart.
            local = isinstance(error, errors.LocalEntryNotFoundError)
            cause = error.__cause__ if local and error.__cause__ else error
            status = (
                cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
            )
            if local and (status == 404 or self._known_absent(file)):
                return None
            answer = f"it answered {status}" if status else str(cause).partition("\n")[0]
            message = f"The Hugging Face hub did not give the {file} of {self.name}: {answer}."
            remedy = "Check the network, and try again later. HF_HUB_OFFLINE=1 uses only the cache."
            if isinstance(cause, errors.OfflineModeIsEnabled):
                if not is_decisive and file != "config.json":
                    warn(f"{message} It is taken to be absent.", stacklevel=2)
                    return None
                remedy = (
                    "The cache cannot tell whether there is one. Load the model once online; or if "
                    "the cache is whole, give its snapshot's folder."
                )
            if status in (401, 403, 404):
                remedy = f"{self.name} is not a folder either. Check the name and `hf auth login`."
            raise UnavailableError(f"{message}\n{remedy}") from error

    def need_all(self, files: Sequence[str]) -> list[Path]:
        """From the hub, several at a time."""
        if not self.local:
            from huggingface_hub import errors, snapshot_download

            patterns = [glob.escape(file) for file in files]
            with contextlib.suppress(OSError, errors.HfHubHTTPError):  # `need` says what is wrong
                snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)
        return [self.need(file) for file in files]

    def find_if_fetched(self, file: str) -> Path | None:
        """As `find`, but asks the hub nothing more."""
        if self.local:
            return self.find(file)
        path = self.need("config.json").parent / file
        return path if path.is_file() else None

    def pinned(self, file: str) -> tuple[str, str | None]:
        """A name and a revision that give this very file again, from anywhere."""
        if self.local:
            return str(absolute(self.name)), None
        return self.name, self.need(file).parent.name  # the cache names a snapshot by its commit

    @property
    def is_adapter(self) -> bool:
        if self.find("config.json") is None:
            return self.find(ADAPTER_CONFIG) is not None
        with warnings.catch_warnings(action="ignore"):  # offline: no adapter was ever fetched
            if self.find(ADAPTER_CONFIG) is None:
                return False
        if any(map(self.find, (INDEX, WEIGHTS))):
            raise UsageError(
                f"{self.name} holds both a whole model and an adapter, so it has two readings: the "
                "adapter may be merged already, or not. Move its files, adapter_*, to a folder of "
                "their own, and load the folder that you mean."
            )
        return True

    def base(self) -> "Repository":
        """The checkpoint that an adapter was trained on."""
        stored = self.json(ADAPTER_CONFIG)
        name, revision = stored.get("base_model_name_or_path") or "?", stored.get("revision")
        try:
            return Repository(str(name), None if revision is None else str(revision))
        except UsageError as error:
            raise UsageError(
                f"{self.name} is an adapter, whose base is not found: {error} Correct "
                f"base_model_name_or_path in its {ADAPTER_CONFIG}."
            ) from error

    def or_base(self, *files: str) -> "Repository":
        """An adapter's base, unless it has one of `files` itself."""
        return self.base() if not any(map(self.find, files)) and self.is_adapter else self

    def _known_absent(self, file: str) -> bool:
        """The cache notes each 404. Otherwise it answers with a path, or with None."""
        from huggingface_hub import try_to_load_from_cache

        known = try_to_load_from_cache(self.name, file, revision=self.revision)
        return known is not None and not isinstance(known, str)

    def need(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            where = "" if self.local else " is not a folder, and on the Hugging Face hub it"
            raise UsageError(f"{self.name}{where} has no {file}.")
        return path

    def json(self, file: str) -> dict[str, Any]:
        return read_json(self.need(file), f"{file} in {self.name}")

    @contextlib.contextmanager
    def unchanging(self) -> Iterator[None]:
        """Refuses what was read from a folder while a save replaced the checkpoint there."""

        def version() -> list[tuple[int, int]]:
            if not self.local or in_bucket(self.name):
                return []
            files = filter(None, map(self.find, ("config.json", ADAPTER_CONFIG)))
            return [(stat.st_ino, stat.st_mtime_ns) for stat in map(Path.stat, files)]

        before = version()
        yield
        if version() != before:
            raise UsageError(f"{self.name} was replaced while it was being read. Try again.")

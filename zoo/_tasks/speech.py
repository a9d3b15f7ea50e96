"""Writing down speech with a Whisper."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from zoo import data, losses
from zoo._base import UsageError
from zoo._generation import (
    generate,
    make_request,
    settings_of,
    transcript_opening,
)
from zoo._sharding import to_host
from zoo._tasks.measures import Track, edits_between, loss_of, of_tokens, words_in
from zoo._tasks.task import Loaded, Table, Task
from zoo._train import Report
from zoo.data import SoundFormat, writes_transcripts


@dataclasses.dataclass(frozen=True)
class Speech(Task):
    name, kinds, does = "speech", ("speech",), "takes sound"

    @classmethod
    def of_checkpoint(cls, name: str, model: Any, read_special_tokens: bool) -> Self:
        given = Task.of_checkpoint(name, model, read_special_tokens).given
        return cls(given._replace(sound=SoundFormat.from_pretrained(name)))

    def export_files(self, model: Any) -> dict[str, str]:
        sound = self.given.sound or SoundFormat(num_mels=model.config.num_mels)
        return super().export_files(model) | {
            data.PROCESSOR: json.dumps(sound._processor(), indent=2)
        }

    def predict(self, loaded: Loaded, inputs: Sequence[str], language: str | None = None) -> Table:
        """For each stretch of each file: its name, the second at which it starts, and its text."""
        settings = self._settings(loaded, language)

        def lines() -> Iterator[tuple[str, float, str]]:
            for file in inputs:
                for second, heard in zip(*self._sound(loaded)._stretches(file), strict=True):
                    yield file, second, self._written(loaded, heard[None], settings)[0]

        return ["id", "second", "text"], lines()

    def evaluate(  # type: ignore[override]
        self, loaded: Loaded, name: str, track: Track, batch_size: int, language: str | None = None
    ) -> Report:
        """The loss is that of the recordings that fit into one stretch."""
        settings, recordings = self._settings(loaded, language), data.recordings_in(name)
        groups = [recordings[i : i + batch_size] for i in range(0, len(recordings), batch_size)]
        edits, words, total, count, scored = 0, 0, 0.0, 0, 0
        for group in track(groups):
            heard = [self._sound(loaded).read(recording.file) for recording in group]
            stretches = np.concatenate(heard)
            batches = np.split(stretches, range(batch_size, len(stretches), batch_size))
            texts = (text for batch in batches for text in self._written(loaded, batch, settings))
            for recording, parts in zip(group, heard, strict=True):
                right = words_in(recording.text)
                edits += edits_between(right, words_in(" ".join(next(texts) for _ in parts)))
                words += len(right)
            if short := [(x[0], y.text) for x, y in zip(heard, group, strict=True) if len(x) == 1]:
                mean, weight = self._loss(loaded, short, settings)
                total, count = total + mean * weight, count + weight
                scored += len(short)
        loss = {"loss": of_tokens(total, count)["loss"]} if count else {}
        if scored < len(recordings):
            loss["recordings_too_long_for_the_loss"] = len(recordings) - scored
        return loss | {"word_error_rate": edits / max(words, 1), "words": words}

    def _sound(self, loaded: Loaded) -> SoundFormat:
        return self.given.sound or SoundFormat(num_mels=loaded.model.config.num_mels)

    def _settings(self, loaded: Loaded, language: str | None) -> dict[str, Any]:
        settings = settings_of(loaded.model, {})
        if not writes_transcripts(settings):
            raise UsageError(
                f"{loaded.name} does not say how a transcript starts. Give it the "
                "generation_config.json of the Whisper that it was tuned from."
            )
        language = language or loaded.flags.get("language")
        own = {"max_length": settings["max_length"] or loaded.model.config.max_length}
        return own if language is None else own | {"language": language}

    def _written(self, loaded: Loaded, heard: np.ndarray, settings: dict[str, Any]) -> list[str]:
        found = to_host(generate(loaded.model, heard, **settings))
        ends = _ends_of(loaded.model)
        return [self.tokenizer.decode(row[~np.isin(row, ends)].tolist()).strip() for row in found]

    def _loss(
        self, loaded: Loaded, short: list[tuple[Any, str]], settings: Any
    ) -> tuple[float, int]:
        model, inputs = loaded.model, np.stack([heard for heard, _ in short])
        openings = transcript_opening(
            model, make_request(model, inputs), settings_of(model, settings)
        )
        end = _ends_of(model)[:1]
        targets = [
            [*opening[1:], *self.tokenizer.encode(text, special_tokens=False), *end]
            for opening, (_, text) in zip(to_host(openings), short, strict=True)
        ]
        limit = model.config.max_length
        batch = {"inputs": inputs, "targets": data.padded([x[:limit] for x in targets], limit)}
        mean, weight, _ = loaded.run(loss_of, batch, losses.sequence_to_sequence)
        return float(mean), int(weight)


def _ends_of(model: Any) -> list[int]:
    return [] if model.config.eos_id is None else np.ravel(model.config.eos_id).tolist()

"""What a speech model expects of its sound."""

import dataclasses
import math
import os
import warnings
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from zoo._base import Repository, UsageError, check_count, readable
from zoo.data._images.processors import PROCESSOR, stored_processor

_MOST_VALUES = 10**8
_WHISPERS = "WhisperFeatureExtractor"
_COMPRESSED = (".flac", ".mp3", ".ogg", ".opus")
_KEYS = {
    "num_mels": "feature_size",
    "rate": "sampling_rate",
    "window": "n_fft",
    "hop": "hop_length",
    "seconds": "chunk_length",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoundFormat:
    """Whisper's log-mel spectrograms. The defaults are those of its checkpoints before large-v3.

    Args:
        num_mels: the number of frequency bands.
        rate: samples a second.
        window: the samples in one frame.
        hop: the samples from one frame to the next.
        seconds: the length of one spectrogram. Shorter sound is padded with silence.
    """

    num_mels: int = 80
    rate: int = 16_000
    window: int = 400
    hop: int = 160
    seconds: int = 30

    def __post_init__(self) -> None:
        for field, key in _KEYS.items():
            check_count(f"{field} ({key} in {PROCESSOR})", getattr(self, field))
        samples = self.seconds * self.rate
        if max(samples, max(samples // self.hop, self.num_mels) * self.window) > _MOST_VALUES:
            raise UsageError(
                f"{self} would take more than {_MOST_VALUES:,} values for one spectrogram. Correct "
                f"it, or its {PROCESSOR}."
            )

    @classmethod
    def from_pretrained(
        cls, name_or_dir: str | os.PathLike[str], revision: str | None = None
    ) -> Self:
        """From a checkpoint's `processor_config.json` or `preprocessor_config.json`.

        Args:
            name_or_dir: a name on the hub, or a folder.
            revision: a branch, tag or commit on the hub.
        """
        files = Repository(name_or_dir, revision)
        stored, _ = stored_processor(files, "feature_extractor", "audio_processor")
        if (named := stored.get("feature_extractor_type", _WHISPERS)) != _WHISPERS:
            raise UsageError(f"{files.name} has a {named}, but zoo implements only {_WHISPERS}.")
        return cls(**{field: stored[key] for field, key in _KEYS.items() if key in stored})

    def read(self, path: str | os.PathLike[str]) -> Float[np.ndarray, "parts mels frames"]:
        """The sound file at `path`, as a spectrogram for each stretch of up to `seconds`.

        A longer sound is cut where it is quietest, so that no word is.
        """
        return self._stretches(path)[1]

    def _processor(self) -> dict[str, Any]:
        """The contents of a preprocessor_config.json."""
        kinds = {"feature_extractor_type": _WHISPERS, "processor_class": "WhisperProcessor"}
        return kinds | {key: getattr(self, field) for field, key in _KEYS.items()}

    def _starts(self, samples: Float[np.ndarray, " samples"]) -> list[int]:
        """Each cut is at the quietest tenth of a second in the last sixth of a stretch."""
        starts, length, tenth = [0], self.seconds * self.rate, max(self.rate // 10, 1)
        while (end := starts[-1] + length) < len(samples):
            count = max(length // 6 // tenth, 1)
            loudness = np.square(samples[end - count * tenth : end]).reshape(count, -1).sum(1)
            starts.append(end - int(loudness[::-1].argmin()) * tenth - tenth // 2)
        return starts

    def _stretches(self, path: str | os.PathLike[str]) -> tuple[list[float], np.ndarray]:
        """And the second at which each starts."""
        from scipy import signal

        rate, samples = read_sound(readable(path))
        samples, length = signal.resample_poly(samples, self.rate, rate), self.seconds * self.rate
        starts = self._starts(samples)
        parts = (np.pad(part, (0, length - len(part))) for part in np.split(samples, starts[1:]))
        transform = signal.ShortTimeFFT(signal.get_window("hann", self.window), self.hop, self.rate)
        filters, spectrograms = self._filters(transform.f), []
        for part in parts:
            power = transform.spectrogram(part, p0=0, p1=length // self.hop, padding="even")
            levels = np.log10(np.maximum(filters @ power, 1e-10))
            spectrograms.append(np.float32(np.maximum(levels, levels.max() - 8) / 4 + 1))
        return [start / self.rate for start in starts], np.stack(spectrograms)

    def _filters(self, hertz: Float[np.ndarray, " bins"]) -> Float[np.ndarray, "mels bins"]:
        """Triangles of equal area up to 8 kHz, on Slaney's scale: linear to 1 kHz, or 15 mels."""
        step = math.log(6.4) / 27
        mels = np.linspace(0, 15 + math.log(8) / step, self.num_mels + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
        corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
        return np.stack([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def read_sound(path: Path) -> tuple[int, Float[np.ndarray, " samples"]]:
    """The rate, and the mean of the channels from -1 to 1."""
    if not path.is_file():
        raise UsageError(f"{path} is no file. Name a WAV, FLAC, MP3 or Ogg file.")
    rate, stored = _read_compressed(path) if path.suffix.lower() in _COMPRESSED else _read_wav(path)
    if not stored.size or not np.isfinite(stored).all():
        raise UsageError(f"{path} holds no sound: it has no samples, or some that are no numbers.")
    samples = stored.reshape(len(stored), -1).mean(1, dtype=np.float64)
    if stored.dtype == np.uint8:
        return rate, samples / 128 - 1
    return rate, samples / -np.iinfo(stored.dtype).min if stored.dtype.kind == "i" else samples


def _read_wav(path: Path) -> tuple[int, np.ndarray]:
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Chunk .* not understood")  # tags, such as a title
            return wavfile.read(path)
    except Exception as error:  # scipy raises many kinds
        raise UsageError(
            f"{path} is not a readable WAV file ({error}). Save it as one, in PCM, or as FLAC."
        ) from error


def _read_compressed(path: Path) -> tuple[int, np.ndarray]:
    try:
        import soundfile
    except ImportError as error:
        raise UsageError(f"{path} needs soundfile: install shardzoo's extra `sound`.") from error
    try:
        stored, rate = soundfile.read(path, dtype="float32")
    except soundfile.SoundFileError as error:
        raise UsageError(f"{path} cannot be decoded ({error}). Save it again.") from error
    return rate, stored

"""WAV files, however they were saved."""

import json
import shutil

import numpy as np
import pytest
from scipy.io import wavfile

import zoo
from tests.helpers import TINY, cli, forward

FORMAT = zoo.data.SoundFormat(seconds=1)


def chord(rate, seconds=0.8):
    time = np.arange(int(rate * seconds)) / rate
    return (
        np.sin(np.pi * time / seconds) * sum(np.sin(2 * np.pi * f * time) for f in (220, 1500)) / 3
    )


def read(tmp_path, rate, samples):
    wavfile.write(tmp_path / "sound.wav", rate, samples)
    return FORMAT.read(tmp_path / "sound.wav")


def test_the_spectrogram_is_that_of_transformers(tmp_path):
    expected = np.load(TINY.parent / "spectrogram.npy")
    np.testing.assert_allclose(read(tmp_path, 16_000, chord(16_000))[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("rate", "stored", "tolerance"),
    [
        (16_000, lambda x: np.int16(np.round(x * 2**15)), 0.01),
        (16_000, lambda x: np.int32(x * 2**31), 1e-4),
        (16_000, lambda x: np.uint8(np.round(x * 128 + 128)), 0.03),
        (16_000, lambda x: np.stack([1.5 * x, 0.5 * x], 1), 1e-4),
        (44_100, np.float32, 0.01),
        (8_000, np.float32, 0.01),
    ],
)
def test_any_type_rate_and_channels_give_the_same_loud_bands(tmp_path, rate, stored, tolerance):
    expected, found = (
        read(tmp_path, 16_000, chord(16_000)),
        read(tmp_path, rate, stored(chord(rate))),
    )
    loud = expected > expected.max() - 0.5
    np.testing.assert_allclose(found[loud], expected[loud], atol=tolerance)


def test_a_long_sound_is_cut_where_it_is_quiet(tmp_path):
    sound = np.concatenate([chord(16_000, 5), np.zeros(1600), chord(16_000, 2)])
    wavfile.write(tmp_path / "a.wav", 16_000, np.float32(sound))
    assert zoo.data.SoundFormat(seconds=6)._stretches(tmp_path / "a.wav")[0] == [0, 5.05]


def test_bad_files(tmp_path):
    with pytest.raises(zoo.UsageError, match="is no file"):
        FORMAT.read(tmp_path)
    with pytest.raises(zoo.UsageError, match="holds no sound"):
        read(tmp_path, 16_000, np.zeros(0, np.int16))
    (tmp_path / "song.wav").write_bytes(b"ID3\4" + bytes(100))
    with pytest.raises(zoo.UsageError, match=r"song\.wav is not a readable WAV file"):
        FORMAT.read(tmp_path / "song.wav")


@pytest.mark.slow
def test_predict_writes_down_each_stretch_in_the_likeliest_language(tmp_path):
    folder = shutil.copytree(TINY / "whisper", tmp_path / "whisper")
    letters = zoo.data.Tokenizer.of_characters(map(chr, range(65, 65 + 53)))
    (folder / "tokenizer.json").write_text(letters.definition)
    sizes = {"feature_size": 6, "chunk_length": 1, "hop_length": 800, "n_fft": 1600}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    rules = {"lang_to_id": {"<|en|>": 50, "<|fr|>": 51}, "task_to_id": {"transcribe": 49}}
    rules |= {"no_timestamps_token_id": 48, "suppress_tokens": list(range(26, 53))}
    (folder / "generation_config.json").write_text(json.dumps(rules))
    wavfile.write(sound := tmp_path / "sound.wav", 16_000, chord(16_000, 1.5))

    model, parts = (
        zoo.from_pretrained(folder),
        zoo.data.SoundFormat.from_pretrained(folder).read(sound),
    )

    def logits(prompt):
        return forward(model, parts[1:], decoder_tokens=np.array([prompt]))[0]

    language = 50 + int(logits([3])[0, 50:52].argmax())
    first = int(logits([3, language, 49, 48])[-1, :26].argmax())
    header, _, second = cli("predict", folder, sound).splitlines()
    assert header == "id,second,text" and second.startswith(
        f"{sound},0.95,{letters.decode([first])}"
    )
    assert second.split(",")[2].isupper() and second.split(",")[2].isalpha()
    table = tmp_path / "metadata.csv"
    said = " ".join(line.split(",")[2] for line in cli("predict", folder, sound).splitlines()[1:])
    table.write_text(f'file_name,text\nsound.wav,"{said} and more"')
    assert json.loads(cli("eval", folder, "--data", table, "--json"))["word_error_rate"] == 0.5
    with pytest.raises(zoo.UsageError, match="no language 'de', but en, fr"):
        cli("predict", folder, sound, "--language", "de")


@pytest.mark.parametrize(("suffix", "error"), [("flac", 1e-6), ("mp3", 0.05)])
def test_compressed_sound_gives_the_spectrogram_of_its_wav(tmp_path, suffix, error):
    import soundfile

    time = np.arange(16_000) / 16_000
    chirp = np.int16(9000 * np.sin(2 * np.pi * (300 + 1000 * time) * time))
    for kind in ("wav", suffix):
        soundfile.write(tmp_path / f"a.{kind}", chirp, 16_000)
    found, expected = (zoo.data.SoundFormat(seconds=2).read(x) for x in sorted(tmp_path.iterdir()))
    assert np.abs(found - expected)[expected > 0.5].mean() < error


def test_the_parts_of_a_processor_of_transformers_5(tmp_path):
    sound = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128}
    image = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 6}}
    parts = {"feature_extractor": sound, "image_processor": image}
    (tmp_path / "processor_config.json").write_text(json.dumps(parts))
    assert zoo.data.SoundFormat.from_pretrained(tmp_path).num_mels == 128
    assert zoo.data.ImageFormat.from_pretrained(tmp_path).width == 6
    (tmp_path / "processor_config.json").rename(tmp_path / "preprocessor_config.json")
    with pytest.raises(zoo.UsageError, match="names no image_processor_type"):
        zoo.data.ImageFormat.from_pretrained(tmp_path)

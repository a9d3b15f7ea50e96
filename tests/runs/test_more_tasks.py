"""The recipes preference, embed, tag and seq2seq, and what is done with their runs."""

import csv
import io
import json
import math
import shlex
import shutil

import numpy as np
import pytest
from scipy.io import wavfile

import zoo
from tests.files import MEANINGS, chat_model, json_lines
from tests.helpers import KEY, TINY, cli, on_random_weights

pytestmark = pytest.mark.slow
WORDS = [f"w{i}" for i in range(6, 36)]


def train(recipe, data, base, out, flags):
    return cli(
        "train", recipe, "--data", data, "--pretrained", base, "--out", out, *shlex.split(flags)
    )


def reports(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def evaluated(model, data):
    return json.loads(cli("eval", model, "--data", data, "--json"))


def encoder(folder):
    """A small BERT with the words of the fixtures' Llama."""
    sizes = {"hidden_size": 32, "num_layers": 1, "num_heads": 2, "intermediate_size": 32}
    config = zoo.models.BERTConfig(
        **sizes, vocab_size=40, max_length=16, dropout=0, attention_dropout=0
    )
    zoo.save_pretrained(on_random_weights(lambda: zoo.models.BERT(config, key=KEY)), folder)
    (folder / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", "##s", *WORDS])
    )
    return folder


def test_preferences_start_at_ln_2_and_resume_without_their_base(tmp_path):
    base, run = chat_model(tmp_path / "base"), tmp_path / "run"
    rows = [{"prompt": word, "chosen": "w30 w31", "rejected": "w32"} for word in WORDS[:20]]
    data = json_lines(tmp_path / "pairs.jsonl", rows)
    flags = "--learning-rate 0.01 --mesh data=2 --batch-size 6"
    train("preference", data, base, run, f"{flags} --steps 6")
    first, *_, last = reports(run)
    assert first["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert last["eval_loss"] < 0.5 and last["eval_accuracy"] == 1 and last["eval_margin"] > 0.4
    report = evaluated(run, data)
    assert report["accuracy"] == 1 and report["loss"] < 0.5
    shutil.rmtree(base)
    train("preference", data, base, run, f"{flags} --steps 9")
    assert reports(run)[-1]["step"] == 9 and reports(run)[-1]["eval_loss"] < last["eval_loss"]


def test_embeddings_train_alike_in_parts_and_are_exported(tmp_path):
    base = encoder(tmp_path / "base")
    rows = [
        {"query": a, "document": f"{a} {b}", "negative": b * (i % 2)}
        for i, (a, b) in enumerate(zip(WORDS, WORDS[::-1], strict=True))
    ]
    data = json_lines(tmp_path / "pairs.jsonl", rows)
    flags = "--steps 8 --batch-size 9 --learning-rate 0.003 --query-prompt 'w6 '"
    train("embed", data, base, tmp_path / "whole", flags)
    train("embed", data, base, tmp_path / "parts", f"{flags} --accumulation-steps 4 --mesh data=2")
    for whole, parts in zip(reports(tmp_path / "whole"), reports(tmp_path / "parts"), strict=True):
        assert parts == pytest.approx(whole, rel=1e-3, abs=1e-4)
    assert evaluated(tmp_path / "whole", data)["loss"] < evaluated(base, data)["loss"]

    cli("export", tmp_path / "whole", tmp_path / "out")
    (texts := tmp_path / "texts.txt").write_text("w7 w8 w9\n\nw10\n")
    for name in ("whole", "out"):
        out = tmp_path / f"{name}.npy"
        cli("embed", tmp_path / name, texts, "--prompt-name", "query", "--out", out)
    assert np.load(tmp_path / "out.npy").shape == (3, 32)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), np.load(tmp_path / "whole.npy"))
    with pytest.raises(zoo.UsageError, match="nothing is overwritten"):
        cli("embed", base, texts, "--out", tmp_path / "out.npy")


def test_tags_are_learned_from_conll_and_found_in_long_texts(tmp_path):
    random = np.random.default_rng(0)
    tags = {"w6 w7": ["B-A", "I-A"], "w8s": ["B-B"], "w9": ["O"], "w10": ["O"]}
    lines = ["-DOCSTART- -X- O", ""]
    for _ in range(60):
        for words in random.choice(list(tags), 5):
            lines += [
                f"{word} X {tag}" for word, tag in zip(words.split(), tags[words], strict=True)
            ]
        lines.append("")
    (data := tmp_path / "eng.train").write_text("\n".join(lines))
    flags = "--steps 60 --learning-rate 0.01 --lora-rank 8 --batch-size 18 --eval-every 60"
    train("tag", data, encoder(tmp_path / "base"), run := tmp_path / "run", flags)
    assert reports(run)[0]["eval_f1"] < 0.5 and reports(run)[-1]["eval_f1"] == 1
    assert evaluated(run, data)["f1"] == 1
    text = "w9  w6 w7 w10 W8s " * 9
    cli("export", run, tmp_path / "out")
    for model in (run, tmp_path / "out"):
        found = list(csv.DictReader(io.StringIO(cli("predict", model, text))))
        assert [(x["label"], x["text"]) for x in found] == [("A", "w6 w7"), ("B", "W8s")] * 9
        assert all(text[int(x["start"]) : int(x["end"])] == x["text"] for x in found)


def test_numbered_tags_are_never_taken_in_the_models_order(tmp_path):
    model = zoo.from_pretrained(base := encoder(tmp_path / "base"))
    model = zoo.models.with_classes(model, ["O", "B-A", "I-A"], classify="tokens", key=KEY)
    zoo.save_pretrained(on_random_weights(lambda: model), base)
    named, numbered = (
        json_lines(tmp_path / f"{name}.jsonl", [{"tokens": WORDS[:3], "tags": tags}])
        for name, tags in (("named", ["B-A", "I-A", "O"]), ("numbered", [0, 1, 2]))
    )
    with pytest.raises(zoo.UsageError, match="--labels"):
        evaluated(base, numbered)
    (apart := tmp_path / "apart.csv").write_text("tokens,tags\nw6,B-A\nw7,I-A\n")
    with pytest.raises(zoo.UsageError, match="Each row has one word"):
        evaluated(base, apart)
    expected = evaluated(base, named)
    found = cli("eval", base, "--data", numbered, "--labels", "B-A,I-A,O", "--json")
    assert json.loads(found) == expected
    flags = f"--labels B-A,I-A,O --steps 1 --eval-data {numbered}"
    train("tag", numbered, base, run := tmp_path / "run", flags)
    assert reports(run)[0]["eval_loss"] == pytest.approx(expected["loss"], rel=1e-5)  # its own head
    assert evaluated(run, numbered) == evaluated(run, named)


def test_a_run_and_eval_agree_on_rows_that_share_a_query_or_a_document(tmp_path):
    pairs = [("w6", "w7"), ("w8", "w7"), ("w9", "w10"), ("w9", "w11")]
    data = json_lines(tmp_path / "pairs.jsonl", [{"query": a, "document": b} for a, b in pairs])
    base = encoder(tmp_path / "base")
    train("embed", data, base, run := tmp_path / "run", f"--steps 1 --eval-data {data}")
    first, expected = reports(run)[0], evaluated(base, data)
    assert first["eval_loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert first["eval_recall"] == expected["recall"]


def test_an_encoder_decoder_learns_to_answer(tmp_path):
    base = shutil.copytree(TINY / "t5", tmp_path / "base")
    shutil.copy(MEANINGS / "llama/tokenizer.json", base)
    data = json_lines(
        tmp_path / "pairs.jsonl", [{"prompt": x, "completion": "w30 w31"} for x in WORDS[:20]]
    )
    flags = "--steps 90 --eval-every 90 --learning-rate 0.02 --batch-size 6"
    train("seq2seq", data, base, run := tmp_path / "run", flags)
    assert reports(run)[-1]["eval_loss"] < reports(run)[0]["eval_loss"] / 4
    assert "w30 w31" in cli("generate", run, "w7", "--max-new-tokens", 4)


def test_a_whisper_learns_its_recordings(tmp_path):
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_layers": 1, "num_heads": 2, "max_length": 12}
    config = zoo.models.WhisperConfig(
        **sizes,
        intermediate_size=16,
        num_decoder_layers=1,
        num_mels=8,
        num_frames=100,
        start_id=1,
        eos_id=0,
    )
    zoo.save_pretrained(zoo.models.Whisper(config, key=KEY), base := tmp_path / "base")
    (base / "tokenizer.json").write_text(
        zoo.data.Tokenizer.of_characters("abcdefghijklmnopqrst").definition
    )
    (base / "preprocessor_config.json").write_text('{"feature_size": 8, "chunk_length": 1}')
    settings = {
        "lang_to_id": {"<|en|>": 2, "<|de|>": 3},
        "task_to_id": {"transcribe": 4},
        "no_timestamps_token_id": 6,
    }
    (base / "generation_config.json").write_text(json.dumps(settings))
    for i in range(5):
        wavfile.write(tmp_path / f"{i}.wav", 16000, np.sin(np.arange(8000) / (2 + i)).astype("f4"))
    data = json_lines(
        tmp_path / "said.jsonl", [{"file_name": f"{i}.wav", "text": "post"} for i in range(5)]
    )
    flags = "--steps 60 --learning-rate 0.02 --eval-every 60"
    train("seq2seq", data, base, run := tmp_path / "run", flags)
    cli("export", run, tmp_path / "out")
    for model in (run, tmp_path / "out"):
        assert evaluated(model, data)["word_error_rate"] == 0

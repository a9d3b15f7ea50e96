"""A checkpoint means here what it means in transformers, and so does an export.

The expected values are those of transformers 5.27 in float32; fixtures/meanings/make.py wrote them.
"""

import csv
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import zoo
from tests.helpers import KEY, cli, forward, slow

CHECKPOINTS = Path(__file__).parents[1] / "fixtures/meanings"
ARRAYS = dict(np.load(CHECKPOINTS / "expected.npz"))
EXPECTED = json.loads((CHECKPOINTS / "expected.json").read_text())
LLAMA = CHECKPOINTS / "llama"


def read(path):
    return json.loads(path.read_text())


def llama_with(tmp_path, without=(), **changes):
    folder = shutil.copytree(LLAMA, tmp_path / "llama", copy_function=shutil.copyfile)
    config = read(folder / "config.json") | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in without})
    )
    return folder


def assert_logits(model, inputs, name):
    np.testing.assert_allclose(forward(model, ARRAYS[inputs]), ARRAYS[name], rtol=1e-4, atol=1e-4)


def generation_ids(folder):
    """transformers turns to config.json only if there is no generation_config.json."""
    stored = read(
        next(p for p in (folder / "generation_config.json", folder / "config.json") if p.exists())
    )
    return stored.get("eos_token_id"), stored.get("pad_token_id")


def test_generate_stops_at_each_eos_of_generation_config():
    assert (
        cli("generate", LLAMA, "w5 w6 w7", "--max-new-tokens", 10).strip() == EXPECTED["completion"]
    )


def test_a_round_trip_keeps_the_eos_list_and_the_pad_token(tmp_path):
    zoo.save_pretrained(zoo.from_pretrained(LLAMA), tmp_path)
    assert generation_ids(tmp_path) == generation_ids(LLAMA)
    assert read(tmp_path / "config.json").get("pad_token_id") == 0


@pytest.mark.slow
def test_an_exported_run_keeps_the_eos_list_and_the_pad_token(tmp_path):
    (tmp_path / "words.txt").write_text("w5 w6 w7\n" * 100)
    sizes = "--steps", 1, "--context", 8, "--batch-size", 2
    cli(
        "train",
        "text",
        "--data",
        tmp_path / "words.txt",
        "--pretrained",
        LLAMA,
        *sizes,
        "--out",
        tmp_path / "run",
    )
    cli("export", tmp_path / "run", tmp_path / "out")
    assert generation_ids(tmp_path / "out") == generation_ids(LLAMA)


def test_is_causal_false_is_refused(tmp_path):
    with pytest.raises(zoo.UsageError, match="has is_causal=False"):
        zoo.from_pretrained(llama_with(tmp_path, is_causal=False))


def test_an_unknown_key_gives_a_warning_and_is_exported(tmp_path):
    with pytest.warns(UserWarning, match="has colour, which is no setting of llama"):
        model = zoo.from_pretrained(llama_with(tmp_path, colour="red"))
    assert_logits(model, "tokens", "tied")
    zoo.save_pretrained(model, tmp_path / "out")
    assert read(tmp_path / "out/config.json")["colour"] == "red"


def test_an_export_keeps_the_settings_of_generation(tmp_path):
    folder, settings = llama_with(tmp_path), {"repetition_penalty": 1.3, "top_k": 50}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model = zoo.from_pretrained(folder)
    zoo.save_pretrained(model, tmp_path / "out")
    assert read(tmp_path / "out/generation_config.json").items() >= settings.items()


def test_dropout_of_attention_probabilities_is_read_and_applied(tmp_path):
    folder, tokens = llama_with(tmp_path, attention_dropout=0.5), ARRAYS["tokens"]
    training = eqx.nn.inference_mode(zoo.from_pretrained(folder), False)
    assert not np.allclose(forward(training, tokens, key=KEY), ARRAYS["tied"], atol=0.1)
    assert_logits(eqx.nn.inference_mode(training), "tokens", "tied")
    assert zoo.from_pretrained(CHECKPOINTS / "bert", dropout=0).config.attention_dropout == 0


def test_a_new_head_does_not_inherit_the_problem_type(tmp_path):
    model = zoo.models.with_classes(zoo.from_pretrained(CHECKPOINTS / "bert"), "ab", key=KEY)
    zoo.save_pretrained(model, tmp_path)
    assert "problem_type" not in read(tmp_path / "config.json")


def test_the_tokenizers_settings_override_its_normalizer():
    tokenizer = zoo.data.Tokenizer.from_pretrained(CHECKPOINTS / "bert")
    cased = zoo.data.Tokenizer(tokenizer.definition, {"do_lower_case": False})
    assert (tokenizer.encode("Anna"), cased.encode("Anna")) == ([2, 8, 3], [2, 10, 3])


def test_llama3_rope_takes_its_original_length_from_max_position_embeddings(tmp_path):
    rope = {
        "rope_type": "llama3",
        "rope_theta": 10000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    assert_logits(
        zoo.from_pretrained(llama_with(tmp_path, rope_parameters=rope)), "tokens", "llama3"
    )


def test_tied_embeddings_may_be_stored_as_the_head_alone(tmp_path):
    folder = llama_with(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_logits(zoo.from_pretrained(folder), "tokens", "tied")


def test_a_round_trip_keeps_problem_type(tmp_path):
    zoo.save_pretrained(zoo.from_pretrained(CHECKPOINTS / "bert"), tmp_path)
    assert read(tmp_path / "config.json").get("problem_type") == "multi_label_classification"


def test_absent_keys_take_mistrals_defaults(tmp_path):
    absent = "max_position_embeddings", "bos_token_id", "eos_token_id"
    folder = llama_with(
        tmp_path, absent, model_type="mistral", architectures=["MistralForCausalLM"]
    )
    (folder / "generation_config.json").unlink()
    config = zoo.from_pretrained(folder).config
    assert (config.max_length, config.bos_id, np.ravel(config.eos_id).tolist()) == (131072, 1, [2])


@pytest.mark.parametrize("size", ["larger", "smaller"])
def test_vit_interpolates_positions_as_transformers_does(size):
    assert_logits(zoo.from_pretrained(CHECKPOINTS / "vit"), f"{size}_image", size)


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_predict_prepares_photos_as_the_checkpoint_says(name):
    """The ViT squashes a photo bilinearly. The ResNet keeps the middle 0.875 of its short side."""
    output = cli("predict", CHECKPOINTS / name, *(CHECKPOINTS / photo for photo in EXPECTED[name]))
    found = [
        [row["label"], float(row["probability"])] for row in csv.DictReader(output.splitlines())
    ]
    assert found == [[label, pytest.approx(p, abs=1e-3)] for label, p in EXPECTED[name].values()]


RECIPE = """
import dataclasses, numpy as np, optax, zoo

@dataclasses.dataclass(frozen=True)
class Config:
    pretrained: str

def loss_fn(model, batch, key):
    return zoo.losses.classification(zoo.batched(model)(batch["tokens"]), batch["label"])

def build(config):
    batch = {"tokens": np.int32([[2, 5, 6, 3]] * 2), "label": np.int32([0, 1])}
    tokenizer = zoo.data.Tokenizer.from_pretrained(config.pretrained)
    given = {"pretrained": config.pretrained, "tokenizer": tokenizer}
    return zoo.Recipe(lambda key, model: model, loss_fn, optax.sgd(0.0), [batch], **given)
"""


@pytest.mark.ci
def test_an_exported_bert_still_gets_token_types(tmp_path):
    (tmp_path / "pairs.py").write_text(RECIPE)
    cli(
        "train",
        tmp_path / "pairs.py",
        "--pretrained",
        CHECKPOINTS / "bert",
        "--mesh",
        "data=1",
        "--out",
        tmp_path / "run",
    )
    cli("export", tmp_path / "run", tmp_path / "out")
    settings = read(tmp_path / "out" / "tokenizer_config.json")
    # By default, only BERT's own class gives token types.
    own_class = settings.get("tokenizer_class", "BertTokenizer") in (
        "BertTokenizer",
        "BertTokenizerFast",
    )
    names = settings.get(
        "model_input_names", ["input_ids", "attention_mask"] + ["token_type_ids"] * own_class
    )
    assert sorted(names) == ["attention_mask", "input_ids", "token_type_ids"]


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the Llama as owner/up, and as owner/down but for one file. Its 404 is a bare one."""

    def do_HEAD(self):
        name = self.path.rsplit("/", 1)[-1]
        status = 200 if (LLAMA / name).is_file() else 404
        if self.path.startswith("/owner/down/") and name == self.server.file:
            status = self.server.status
        body = (LLAMA / name).read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 200:
            self.send_header("ETag", f'"{zlib.crc32(body):040x}"')
            self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


LOAD = """
import time, zoo
time.sleep = lambda seconds: None  # between the hub client's retries
for name in "owner/up", "owner/down":
    try:
        zoo.from_pretrained(name)
        settings = zoo.data.Tokenizer.from_pretrained(name).settings
        print("Loaded, with pad_token", settings.get("pad_token"))
    except (ValueError, OSError) as error:
        print(repr(str(error)))
"""


@pytest.mark.parametrize(
    ("file", "status"),
    [
        ("tokenizer_config.json", 429),
        slow("tokenizer_config.json", 503),
        slow("model.safetensors", 503),
    ],
)
@pytest.mark.slow
def test_a_hub_outage_is_an_error_that_gives_the_status(tmp_path, file, status):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.file, hub.status = file, status
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        done = subprocess.run([sys.executable, "-c", LOAD], env=env, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 0, done.stderr
    up, down = done.stdout.splitlines()
    assert up == "Loaded, with pad_token <pad>"
    assert str(status) in down.replace(endpoint, "").replace(str(tmp_path), "")

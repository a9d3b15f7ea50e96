"""A short fine-tuning beside transformers: python -m benchmarks.classify PYTHON_WITH_TORCH

Both start DistilBERT with a new head, and use the defaults of `zoo train classify`.
"""

import csv
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL, SEEDS = "distilbert/distilbert-base-uncased", (0, 1, 2)
EPOCHS, BATCH, RATE = 3, 16, 5e-5
SUBJECTS = ["The film", "This hotel", "Our dinner", "The lecture", "That novel", "The delivery"]
VERBS = ["was", "turned out", "seemed", "felt"]
WORDS = {
    "good": [
        "superb",
        "delightful",
        "excellent",
        "charming",
        "wonderful",
        "flawless",
        "splendid",
        "lovely",
    ],
    "bad": ["dreadful", "tedious", "awful", "shabby", "terrible", "useless", "miserable", "dismal"],
}


def write_tables(folder: Path) -> None:
    """Held-out rows have adjectives that training lacks."""
    for name, part, count in (("train", slice(6), 112), ("test", slice(6, 8), 64)):
        rows = [
            (f"{subject} {verb} {word}.", label)
            for label, words in WORDS.items()
            for subject, verb, word in itertools.product(SUBJECTS, VERBS, words[part])
        ]
        with open(folder / f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *random.Random(0).sample(rows, count)])


def with_zoo(folder: Path, seed: int) -> float:
    data = ["--data", folder / "train.csv", "--eval-data", folder / "test.csv"]
    flags = ["--pretrained", MODEL, "--seed", seed, "--out", folder / str(seed)]
    line = [sys.executable, "-m", "zoo", "train", "classify", *data, *flags]
    subprocess.run(list(map(str, line)), check=True, capture_output=True)
    last = (folder / str(seed) / "metrics.jsonl").read_text().splitlines()[-1]
    return json.loads(last)["eval_loss"]


def with_transformers(folder: Path, seed: int) -> float:
    import torch
    import transformers

    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).train()
    train, test = (
        list(csv.DictReader((folder / f"{name}.csv").read_text().splitlines()))
        for name in ("train", "test")
    )

    def loss_of(rows: list[dict[str, str]]) -> torch.Tensor:
        inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return model(**inputs, labels=torch.tensor([int(r["label"] == "good") for r in rows])).loss

    steps = EPOCHS * len(train) // BATCH
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    for _ in range(EPOCHS):
        random.shuffle(train)
        for start in range(0, len(train), BATCH):
            loss_of(train[start : start + BATCH]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval()
    return loss_of(test).item()


def main(peer: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_tables(folder := Path(name))
        line = [peer, __file__, "--peer", name]
        theirs = json.loads(subprocess.run(line, check=True, capture_output=True).stdout)
        ours = [with_zoo(folder, seed) for seed in SEEDS]
    for contender, losses in (("zoo", ours), ("transformers", theirs)):
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print(f"{contender}: held-out loss {statistics.median(losses):.3f} ({each})")


if __name__ == "__main__":
    if sys.argv[1] == "--peer":
        print(json.dumps([with_transformers(Path(sys.argv[2]), seed) for seed in SEEDS]))
    else:
        main(sys.argv[1])

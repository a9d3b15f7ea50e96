"""Recipes beside sentence-transformers and trl: python -m benchmarks.tasks PYTHON_WITH_TORCH

Times are of whole commands, with loading, compiling, two evaluations and saving. The rows are
names and docstrings from Python's own library. Name any of the tasks to run only those.
"""

import ast
import contextlib
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

ENCODER, CHAT = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS, PREFERENCES = 960, 40  # to train on; a fifth as many are held out
SEEDS = {"vectors": 1, "embed": 3, "preference": 1}  # how many; only embed has dropout


def write_tables(folder: Path) -> None:
    import zoo  # which the peer's environment lacks

    described = {}
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                described[f"{file.stem}.{node.name}"] = " ".join(text.split()[:24])
    found = list({text: name for name, text in described.items()}.items())
    random.Random(0).shuffle(found)
    pairs = [{"query": name, "document": text} for text, name in found]
    preferences = [
        {
            "prompt": [{"role": "user", "content": f"What does {name} do?"}],
            "chosen": [{"role": "assistant", "content": text}],
            "rejected": [{"role": "assistant", "content": other}],
        }
        for (text, name), (other, _) in zip(found, found[::-1], strict=True)
    ]
    for task, rows, count in (("embed", pairs, PAIRS), ("preference", preferences, PREFERENCES)):
        for part, own in (("train", rows[:count]), ("test", rows[count : count + count // 5])):
            (folder / f"{task}-{part}.jsonl").write_text("\n".join(map(json.dumps, own)))
    numbers = zoo.data.batches({"i": np.arange(PREFERENCES)}, 4)
    order = np.concatenate([batch["i"] for batch in numbers]).tolist()
    (folder / "order.json").write_text(json.dumps(order))  # in which zoo takes the preferences
    (folder / "texts.txt").write_text("\n".join(text for text, _ in found))


def timed(folder: Path, *line: Any) -> tuple[float, str]:
    start, uncached = time.perf_counter(), os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    done = subprocess.run(
        list(map(str, line)), cwd=folder, env=uncached, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def with_zoo(task: str, seed: int, folder: Path) -> tuple[float, Any]:
    zoo = sys.executable, "-m", "zoo"
    if task == "vectors":
        return timed(folder, *zoo, "embed", ENCODER, "texts.txt", "--out", "zoo.npy")[0], None
    data = "--data", f"{task}-train.jsonl", "--eval-data", f"{task}-test.jsonl"
    model = ["--pretrained", ENCODER] if task == "embed" else ["--pretrained", CHAT]
    options = "--epochs", 1, "--seed", seed, "--out", f"zoo-{task}-{seed}"
    seconds, _ = timed(folder, *zoo, "train", task, *data, *model, *options)
    last = json.loads(
        (folder / f"zoo-{task}-{seed}" / "metrics.jsonl").read_text().splitlines()[-1]
    )
    return seconds, {name: x for name, x in last.items() if name.startswith("eval_")}


def settings(batch_size: int, rate: float, steps: int) -> dict[str, Any]:
    """The recipes' defaults, in the words of transformers' Trainer."""
    return {
        "output_dir": "peer",
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": batch_size,
        "learning_rate": rate,
        "warmup_steps": steps // 20,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
        "bf16": False,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "report_to": [],
    }


def with_peer(task: str, seed: int) -> Any:
    import sentence_transformers as st

    if task == "vectors":
        st.SentenceTransformer(ENCODER).encode(Path("texts.txt").read_text().splitlines())
        return None
    import datasets

    data = {
        name: datasets.Dataset.from_list(
            list(map(json.loads, Path(f"{task}-{part}.jsonl").read_text().splitlines()))
        )
        for name, part in (("train_dataset", "train"), ("eval_dataset", "test"))
    }
    if task == "embed":
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

        model = st.SentenceTransformer(ENCODER)
        arguments = st.SentenceTransformerTrainingArguments(
            **settings(32, 5e-5, PAIRS // 32), seed=seed
        )
        loss = MultipleNegativesRankingLoss(model)
        trainer = st.SentenceTransformerTrainer(model, arguments, loss=loss, **data)
    else:
        import trl

        order = json.loads(Path("order.json").read_text())
        data["train_dataset"] = data["train_dataset"].select(order)
        arguments = trl.DPOConfig(
            **settings(4, 1e-6, PREFERENCES // 4),
            train_sampling_strategy="sequential",
            model_init_kwargs={"dtype": "float32"},
        )
        trainer = trl.DPOTrainer(CHAT, args=arguments, **data)
    trainer.evaluate()
    trainer.train()
    trainer.save_model(f"peer-{task}-{seed}")
    found = trainer.evaluate()
    return {name: found[name] for name in found.keys() & {"eval_loss", "eval_rewards/accuracies"}}


def compare(task: str, seed: int, peer: str, folder: Path) -> None:
    ours, result = with_zoo(task, seed, folder)
    theirs, printed = timed(folder, peer, Path(__file__).resolve(), "--peer", task, seed)
    print(f"{task}: zoo {ours:.1f} s, the peer {theirs:.1f} s, ratio {theirs / ours:.2f}")
    if task == "embed":  # whose own losses depend on which rows share a batch
        line = sys.executable, "-m", "zoo", "eval", f"zoo-embed-{seed}", f"peer-embed-{seed}"
        print(timed(folder, *line, "--data", "embed-test.jsonl")[1], flush=True)
    elif task == "preference":
        print(f"  held out: zoo {result}, the peer {json.loads(printed)}", flush=True)


def main(peer: str, *tasks: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_tables(folder := Path(name))
        for task in tasks or SEEDS:
            for seed in range(SEEDS[task]):
                compare(task, seed, peer, folder)


if __name__ == "__main__":
    if sys.argv[1] == "--peer":
        with contextlib.redirect_stdout(sys.stderr):
            outcome = with_peer(sys.argv[2], int(sys.argv[3]))
        print(json.dumps(outcome))
    else:
        main(*sys.argv[1:])

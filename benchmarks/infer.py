"""Inferred splits against reference annotations, on tensor=2, as `zoo.explain` measures them.

    python -m benchmarks.infer [NAME...]

The references are model-labelled, in Megatron's style. Where a model has several, the best is the
one with the least arithmetic, or within 10% of that, the fewest bytes. Nothing is run, so this
needs no quiet machine. Some cases need diffrax or eqx-zoo, and are left out without them.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import optax

import zoo
from benchmarks import stock_models as stock
from zoo import COLUMN, ROW, Split
from zoo.models._formats.registry import family_for

MOST_FLOPS, MOST_BYTES = 1.1, 1.25


class Case(NamedTuple):
    make: Callable[[], Any]
    inputs: jax.ShapeDtypeStruct
    references: list[dict[str, Split]] | None  # None: the model's own, which it is stripped of


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "float32")


def loss_fn(model: Any, x: Any, key: Any) -> Any:
    y = jax.tree.leaves(zoo.batched(model)(x, key=key))[0]
    return jax.nn.logsumexp(y, -1).mean()


def along(dim: int, rank: int, unit: int = 1) -> Split:
    return Split(*("tensor" if i == dim else None for i in range(rank)), unit=unit)


def pair(column: str, row: str, rank: int = 2, unit: int = 1) -> dict[str, Split]:
    return {column: along(0, rank, unit), row: along(1, rank, unit)}


def mlp(prefix: str, first: int = 0) -> dict[str, Split]:
    return pair(f"{prefix}layers.{first}.weight", f"{prefix}layers.{first + 1}.weight")


def ours(model_type: str, n: int) -> Callable[[], Any]:
    family: Any = family_for(model_type)
    return lambda: family.model(family.example(n), key=stock.KEY)


def eqx_zoo_llama() -> Any:
    from eqx_zoo import CausalLM, Config

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1024}
    settings = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rms_norm_eps": 1e-6}
    return CausalLM(
        Config.from_hf({**sizes, **settings, "rope_theta": 1e4, "tie_word_embeddings": False}),
        key=stock.KEY,
    )


TOKENS, IMAGES = jax.ShapeDtypeStruct((4, 32), "int32"), floats(4, 3, 16, 16)
TIED = {"table.weight": COLUMN, **mlp("**.mlp.")}
FUSED = pair("**.qkv.weight", "**.out.weight")
SPECTRAL = {"spectra.*": along(0, 3), "bypasses.*.weight": along(0, 3)}
ALTERNATING = {
    f"{name}.{i}{end}": along(i % 2, 3)
    for name, end in (("spectra", ""), ("bypasses", ".weight"))
    for i in range(4)
}
CASES = {
    "mlp": Case(
        lambda: eqx.nn.MLP(784, 10, 512, 4, key=stock.KEY), floats(64, 784), [mlp("") | mlp("", 2)]
    ),
    "fused qkv, tied": Case(lambda: stock.GPT(scanned=False), TOKENS, [TIED | FUSED, TIED]),
    "scanned layers": Case(lambda: stock.GPT(scanned=True), TOKENS, [TIED | FUSED]),
    "vision transformer": Case(
        stock.ViT,
        IMAGES,
        [
            {"**.*_proj.weight": along(0, 2, 16), "**.output_proj.weight": along(1, 2, 16)}
            | mlp("mlps.*.")
        ],
    ),
    "convnext": Case(
        lambda: stock.image_classifier(stock.convnext_block),
        IMAGES,
        [pair("**.body.layers.2.weight", "**.body.layers.4.weight", 4)],
    ),
    "group norm": Case(
        lambda: stock.image_classifier(stock.group_norm_block),
        IMAGES,
        [pair("**.body.layers.1.weight", "**.body.layers.4.weight", 4)],
    ),
    "inverted residuals": Case(
        lambda: stock.image_classifier(stock.inverted_block),
        IMAGES,
        [
            pair("**.body.layers.0.weight", "**.body.layers.4.weight", 4)
            | {"**.body.layers.2.weight": along(0, 4)}
        ],
    ),
    "fourier operator": Case(
        stock.FourierOperator,
        floats(8, 2, 64),
        [splits | mlp("project.") for splits in (ALTERNATING, SPECTRAL, {})],
    ),
    "state space": Case(
        lambda: eqx.nn.Sequential([stock.StateSpace(), stock.StateSpace()]),
        floats(4, 32, 64),
        [
            pair("**.b", "**.c")
            | pair("**.up.weight", "**.down.weight")
            | {"**.gate.weight": COLUMN, "**.decay": Split("tensor")}
        ],
    ),
    "flow": Case(stock.Flow, floats(64, 16), [mlp("couplings.*."), mlp("couplings.*.", 1)]),
    "neural ode": Case(stock.NeuralODE, floats(16, 32), [mlp("field.") | mlp("field.", 2)]),
    "second derivatives": Case(
        stock.Laplacian, floats(64, 2), [mlp("field.", i) | mlp("field.", i + 2) for i in (0, 1)]
    ),
    "recurrent": Case(stock.Recurrent, floats(8, 20, 16), [mlp("head.")]),
    "lstm": Case(stock.LSTM, TOKENS, [{"head.weight": COLUMN, "cell.weight_*": COLUMN}]),
    "operator network": Case(stock.OperatorNetwork, floats(16, 100), [mlp("*.") | mlp("*.", 2)]),
    "eqx-zoo llama": Case(
        eqx_zoo_llama,
        TOKENS,
        [
            {
                "**.*_proj.weight": COLUMN,
                "**.o_proj.weight": ROW,
                "**.down_proj.weight": ROW,
                "lm_head.weight": COLUMN,
            }
        ],
    ),
    **{name: Case(ours(name, 8), TOKENS, None) for name in ("gpt2", "llama", "mixtral", "bert")},
    **{name: Case(ours(name, 8), IMAGES, None) for name in ("vit", "resnet")},
}


def cost(model: Any, splits: dict[str, Split], inputs: Any) -> tuple[float, int]:
    trainer = zoo.Trainer(loss_fn, optax.sgd(0.1), zoo.make_mesh(tensor=2))
    report = zoo.explain(trainer, zoo.annotate(model, splits), inputs)
    return report.device_flops, sum(c.bytes for c in report.collectives)


def compare(name: str, case: Case) -> bool:
    model = eqx.filter_eval_shape(case.make)
    references = case.references or [{p: s for p, s in zoo.splits_of(model).items() if s.axes}]
    model, start = zoo.annotate(model, {"**": zoo.REPLICATED}), time.perf_counter()
    splits = zoo.infer_splits(model, loss_fn, case.inputs)
    seconds = time.perf_counter() - start
    costs = [cost(model, reference, case.inputs) for reference in references]
    near_least = [pair for pair in costs if pair[0] <= MOST_FLOPS * min(costs)[0]]
    best, found = min(near_least, key=lambda pair: pair[1]), cost(model, splits, case.inputs)
    flops, moved = found[0] / best[0], found[1] / best[1]
    met = flops <= MOST_FLOPS and moved <= MOST_BYTES
    print(
        f"| {name} | {flops:.2f} | {moved:.2f} | {seconds:.1f} | {'' if met else 'missed'} |",
        flush=True,
    )
    return met


def time_an_8b_llama() -> None:
    sizes = {"num_kv_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
    model = eqx.filter_eval_shape(zoo.models.Llama, zoo.models.LlamaConfig(**sizes), key=stock.KEY)
    unrolled = eqx.filter_eval_shape(lambda: [stock.FusedBlock(4096, False) for _ in range(40)])

    def of_blocks(blocks: Any, x: Any, key: Any) -> Any:
        for block in blocks:
            x = jax.vmap(block)(x)
        return x.mean()

    tokens = {"tokens": jax.ShapeDtypeStruct((8, 2048), "int32")}
    for title, arguments in {
        "Llama": (
            zoo.annotate(model, {"**": zoo.REPLICATED}),
            zoo.losses.language_modeling,
            tokens,
        ),
        "transformer of 40 unrolled layers": (unrolled, of_blocks, floats(8, 2048, 4096)),
    }.items():
        start = time.perf_counter()
        count = len(zoo.infer_splits(*arguments))
        print(f"An 8B {title}: {count} splits in {time.perf_counter() - start:.1f} s")


def main() -> None:
    zoo.use_cpu_devices(2)
    warnings.simplefilter("ignore", zoo.ShardingWarning)
    print("| Model | FLOPs a device | Bytes moved | Seconds | |\n|---|---|---|---|---|")
    results = []
    for name in sys.argv[1:] or CASES:
        try:
            results.append(compare(name, CASES[name]))
        except ImportError as error:
            print(f"| {name} | | | | needs {error.name} |")
    print(f"\n{sum(results)} of {len(results)} are within {MOST_FLOPS} and {MOST_BYTES} times.")
    if not sys.argv[1:]:
        time_an_8b_llama()


if __name__ == "__main__":
    main()

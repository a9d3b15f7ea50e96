import equinox as eqx
import jax
import numpy as np
import pytest

import zoo
from tests.helpers import KEY, TINY, assert_equal, forward, mesh, recorded, start, tokens
from zoo._generation.stream import TextStream
from zoo._kernels.cpu.loops import unstack_for_decoding

PROMPTS, _, RECORD = recorded(TINY / "gpt2/io.npz")


@pytest.fixture(scope="module")
def model():
    return zoo.from_pretrained(TINY / "gpt2")


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_each_left_padded_row_equals_its_prompt_alone(name):
    model, mask = zoo.from_pretrained(TINY / name), np.arange(12) >= np.array([[0], [7], [7]])
    placed = zoo.shard(model, mesh(data=2, tensor=2))
    found = zoo.generate(placed, np.where(mask, PROMPTS, -1), 16, mask)
    assert_equal(found[0], recorded(TINY / name / "io.npz")[2]["generated"][0])
    assert_equal(found[1:], zoo.generate(model, PROMPTS[1:, 7:], 16))


@pytest.mark.ci
def test_prompts_of_different_lengths_and_other_counts_compile_nothing_more(model, caplog):
    prompts = [PROMPTS[0].tolist(), PROMPTS[1, :3], [4]]
    found = zoo.generate(model, prompts, 16)
    assert_equal(found[0], RECORD["generated"][0])
    zoo.generate(model, prompts[:1], 5)
    with jax.log_compiles():
        for prompt, row in zip(prompts, np.array(found), strict=True):
            assert_equal(
                zoo.generate(model, [prompt], 2 + len(prompt)), row[None, : 2 + len(prompt)]
            )
    assert "_read_prompts" not in caplog.text and "_continue" not in caplog.text
    with jax.log_compiles():
        zoo.generate(model, tokens(1, 17), 1)
    assert "_read_prompts" in caplog.text


@pytest.mark.parametrize("cached", [True, False])
def test_a_callback_gets_each_token_until_all_rows_stop(model, cached):
    expected, seen = RECORD["generated"][:1], []
    eos = int(expected[0, 2])
    call = model if cached else lambda tokens: model(tokens)
    found = zoo.generate(call, PROMPTS[:1], 8, eos_id=eos, callback=seen.append)
    stop = expected[0].tolist().index(eos) + 1
    assert_equal(np.stack(seen, 1), expected[:, :stop])
    assert np.array(found)[0].tolist() == [*expected[0, :stop], *[eos] * (8 - stop)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [(b" \xc3\xa9\r\n\0", ["a ", "\xe9", "\r\n"]), (b"b\xc3", ["ab", "\ufffd"])],
)
def test_a_stream_writes_only_whole_characters(text, expected):
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {chr(n) if n < 128 else f"<0x{n:02X}>": n for n in range(256)}
    by_bytes = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    by_bytes.decoder, written = decoders.ByteFallback(), []
    stream = TextStream(zoo.data.Tokenizer(by_bytes.to_str()), written.append, b"a", stops=[0])
    for token in text:
        stream.add([token])
    stream.close()
    assert written == expected


def test_a_row_stops_at_eos():
    expected = recorded(TINY / "llama/io.npz")[2]["generated"]
    eos = int(expected[0, 3])
    expected[np.cumsum(expected == eos, 1) > 0] = eos
    found = zoo.generate(zoo.from_pretrained(TINY / "llama"), PROMPTS, 16, eos_id=eos)
    assert_equal(found, expected)


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.6}])
def test_sampling_follows_the_distribution(model, options):
    prompt = PROMPTS[:1, :2]
    expected = np.array(jax.nn.softmax(forward(model, prompt)[0, -1] / 0.8))
    order = np.argsort(-expected)
    kept = (
        options.get("top_k")
        or np.searchsorted(expected[order].cumsum(), options.get("top_p", 2)) + 1
    )
    expected[order[kept:]] = 0
    drawn = zoo.generate(model, prompt.repeat(4000, 0), 1, temperature=0.8, key=KEY, **options)
    found = np.bincount(np.ravel(drawn), minlength=53) / 4000
    assert not found[expected == 0].any()
    assert np.abs(found - expected / expected.sum()).max() < 0.03  # four standard errors at worst


@pytest.mark.slow
def test_sampling_is_the_same_on_every_mesh(model):
    options = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "key": KEY}
    placed = zoo.shard(model, mesh(fsdp=2, tensor=4))
    assert_equal(
        zoo.generate(placed, PROMPTS, 8, **options), zoo.generate(model, PROMPTS, 8, **options)
    )


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (tokens(1, 12), {"max_new_tokens": 29}, "context length, 40.*at most 28"),
        (tokens(4), {}, r"pass \[tokens\]"),
        (tokens(1, 2), {"mask": [[1, 0]]}, "padding on the left"),
        ([[1, 2], [3]], {"mask": [[1, 1], [0, 1]]}, "Leave out the mask"),
        ([[1, 2], []], {}, "at least one token"),
        ([[53]], {}, "from 0 to 52"),
        ([[1]], {"temperature": 1}, "needs a key"),
        ([[1]], {"top_p": 0}, "top_p"),
    ],
)
def test_mistakes(model, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        zoo.generate(model, prompts, **options)


@pytest.mark.parametrize("sizes", [None, {"fsdp": 2, "tensor": 2}])
def test_unrolled_layers_share_the_stacks_memory(model, sizes):
    model = model if sizes is None else zoo.shard(model, mesh(**sizes))
    whole = model.blocks.layers.feed_forward.up.weight
    with zoo.tuned_kernels():
        second = unstack_for_decoding(model.blocks.layers, 16)[1].feed_forward.up.weight
    assert_equal(second, np.array(whole)[1])
    for a, b in zip(second.addressable_shards, whole.addressable_shards, strict=True):
        assert np.shares_memory(np.asarray(a.data), np.asarray(b.data))


@pytest.mark.slow
def test_generating_between_steps_that_donate_the_weights(model):
    trainer, state = start(mesh(), model, loss=zoo.losses.language_modeling)
    found = zoo.generate(state.model, PROMPTS, 16)
    state, _ = trainer.step(state, {"tokens": PROMPTS})
    assert_equal(found, RECORD["generated"])
    copy = zoo.shard(zoo.to_host(state.model), mesh())
    assert_equal(zoo.generate(state.model, PROMPTS, 16), zoo.generate(copy, PROMPTS, 16))


@pytest.mark.slow
def test_weights_that_the_user_split_by_layer(model):
    on = mesh(fsdp=2)
    blocks = eqx.filter_shard(model.blocks, jax.NamedSharding(on, jax.P("fsdp")))
    placed = eqx.tree_at(lambda m: m.blocks, zoo.shard(model, on), blocks)
    assert_equal(zoo.generate(placed, PROMPTS, 16), RECORD["generated"])

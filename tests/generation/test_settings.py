"""A checkpoint's settings of generation, and the arguments that override them."""

import json
import random
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.files import letters, write
from tests.helpers import KEY, TINY, in_transformers, llama, mesh, needs_transformers, slow
from zoo._generation import TextStream
from zoo._generation.stops import Stops

PROMPTS = [[5], [7, 3, 7, 3, 9], [11, 4, 8]]


def with_settings(folder, name="gpt2", on=None, **settings):
    shutil.copytree(TINY / name, folder, dirs_exist_ok=True)
    start = json.loads((folder / "config.json").read_text()).get("decoder_start_token_id")
    write(
        folder / "generation_config.json", json.dumps({"decoder_start_token_id": start} | settings)
    )
    return zoo.from_pretrained(folder, on)


def as_in_transformers(folder, cases):
    listed = write(folder / "cases.json", json.dumps(cases))
    return in_transformers(listed, script="reference_generation.py")


def begins_with(found, expected):
    """Ours are filled up to one length."""
    return [
        row[: len(tokens)] for row, tokens in zip(found.tolist(), expected, strict=True)
    ] == expected


def drawn_settings(draw, beams, likely):
    """With every rule switched on, so that few programs are compiled."""
    return {
        "num_beams": beams,
        "eos_token_id": draw.sample(likely, 2),
        "max_length": draw.randint(9, 16),
        draw.choice(["min_length", "min_new_tokens"]): draw.randint(1, 7),
        "repetition_penalty": draw.choice([0.7, 1.01, 1.6]),
        "no_repeat_ngram_size": 2,
        "length_penalty": draw.choice([-1.0, 0.0, 1.0, 2.0]),
        "forced_bos_token_id": draw.randint(13, 20),
        "forced_eos_token_id": 52,
        "suppress_tokens": [draw.choice([x for x in likely if not 13 <= x <= 20 and x != 52])],
        "begin_suppress_tokens": [x for x in draw.sample(likely, 3) if not 13 <= x <= 20] + [1],
        "bad_words_ids": [draw.sample(likely, 2), [draw.randrange(50)]],
    }


@pytest.mark.slow
@needs_transformers
def test_drawn_settings_give_the_tokens_of_transformers(tmp_path):
    draw, cases, found = random.Random(0), [], []
    searches = {
        ("gpt2", None): [(1, False), (3, False), (2, "never")],
        ("bart", "tensor"): [(1, False), (4, True)],
        ("t5", None): [(2, False)],
        ("mistral", "data"): [(3, True)],
    }
    for (name, axis), listed in searches.items():
        on = mesh(**{axis: 3 if axis == "data" else 2}) if axis else None
        model = with_settings(tmp_path / name, name, on)
        sampled = zoo.generate(model, PROMPTS, 16, temperature=0.5, key=KEY)
        likely = sorted({*np.ravel(sampled).tolist(), 21, 22, 23})
        for beams, early in listed * 12:
            settings = drawn_settings(draw, beams, likely) | {"early_stopping": early}
            cases.append({"name": str(tmp_path / name), "prompts": PROMPTS, "settings": settings})
            found.append(zoo.generate(model, PROMPTS, **settings))
    expected = as_in_transformers(tmp_path, cases)
    pairs = zip(cases, found, expected, strict=True)
    assert [(case, x.tolist(), y) for case, x, y in pairs if not begins_with(x, y)] == []
    assert len({len(tokens) for case in expected for tokens in case}) > 8


ARTICLE = (
    "The old bridge over the river was closed on Monday, after engineers found cracks in two of "
    "its piers. The council said that repairs would take at least six months and cost four million "
    "pounds. Until then, buses will go round by the new road, and a ferry will carry people on "
    "foot. Shop owners on both banks fear that they will lose much of their trade."
)


@pytest.mark.hub
@needs_transformers
@pytest.mark.parametrize(
    ("name", "prompt", "settings"),
    [
        pytest.param("facebook/bart-large-cnn", ARTICLE, {}, marks=pytest.mark.deep),
        ("google-t5/t5-small", f"summarize: {ARTICLE}", {"max_new_tokens": 40, "num_beams": 4}),
        (
            "HuggingFaceTB/SmolLM2-135M",
            "Fruit:\n1.",
            {"max_new_tokens": 30, "stop_strings": ["\n3"]},
        ),
    ],
    ids=["bart", "t5", "smollm2"],
)
def test_real_checkpoints_generate_as_in_transformers(tmp_path, name, prompt, settings):
    tokenizer, model = zoo.data.Tokenizer.from_pretrained(name), zoo.from_pretrained(name)
    prompts = [tokenizer.encode(prompt), tokenizer.encode(prompt[: len(prompt) * 3 // 4])]
    [expected] = as_in_transformers(
        tmp_path, [{"name": name, "prompts": prompts, "settings": settings}]
    )
    assert begins_with(zoo.generate(model, prompts, **settings), expected)


@pytest.mark.hub
@needs_transformers
def test_whisper_begins_a_transcript_as_in_transformers(tmp_path):
    name, sound = "openai/whisper-tiny", tmp_path / "sound.npy"
    np.save(sound, np.float32(np.random.default_rng(0).normal(0, 0.3, (1, 80, 3000))))
    listed = [{"max_new_tokens": 12} | more for more in ({}, {"language": "german"})]
    cases = [{"name": name, "sound": str(sound), "settings": settings} for settings in listed]
    model = zoo.from_pretrained(name)
    for settings, expected in zip(listed, as_in_transformers(tmp_path, cases), strict=True):
        assert expected[0] and begins_with(
            zoo.generate(model, np.load(sound), **settings), expected
        )


def test_the_checkpoints_end_token_ends_a_text_unless_it_is_overridden(tmp_path):
    [plain] = zoo.generate(with_settings(tmp_path), [[3, 9]], 8).tolist()
    model = with_settings(tmp_path, eos_token_id=plain[0], do_sample=True)
    assert zoo.generate(model, [[3, 9]], 8).tolist() == [[plain[0]] * 8] != [plain]
    assert zoo.generate(model, [[3, 9]], 8, eos_id=[]).tolist() == [plain]


def test_a_setting_that_we_lack_is_refused_unless_it_is_overridden(tmp_path):
    model = with_settings(tmp_path, num_beam_groups=2, typical_p=0.5)
    with pytest.raises(zoo.UsageError, match="asks for num_beam_groups=2"):
        zoo.generate(model, [[3, 9]], 8)
    assert zoo.generate(model, [[3, 9]], 8, num_beam_groups=None).shape == (1, 8)
    with pytest.raises(zoo.UsageError, match="asks for typical_p"):
        zoo.generate(model, [[3, 9]], 8, num_beam_groups=None, top_k=3, key=KEY)
    with pytest.raises(zoo.UsageError, match="no setting beams"):
        zoo.generate(model, [[3, 9]], 8, beams=2)


def test_sampling_is_asked_for_and_the_checkpoint_supplies_the_rest(tmp_path):
    def draw(**settings):
        return zoo.generate(model, [[3, 9]], 8, key=KEY, **settings).tolist()

    model = with_settings(tmp_path, temperature=5.0)
    assert draw(top_p=0.99) == draw(top_p=0.99, temperature=5.0) != draw()
    assert draw(do_sample=True) != draw() == draw(min_p=1.0)


@pytest.mark.ci
@pytest.mark.parametrize("caches", [True, slow(False)])
def test_a_beam_for_each_token_finds_the_likeliest_two(caches):
    model, prompts = llama(vocab_size=6, num_layers=1), np.array(list(np.ndindex(6, 2)))
    every = np.array([[*prompt, *rest] for prompt in prompts for rest in np.ndindex(6, 6)])
    best = zoo.log_probabilities(model, every)[:, 1:].sum(1).reshape(12, 36).argmax(1)
    called = model if caches else lambda tokens: model(tokens)
    found = zoo.generate(called, prompts, 2, num_beams=6)
    assert found.tolist() == np.stack(divmod(best, 6), -1).tolist()
    assert found.tolist() != zoo.generate(called, prompts, 2).tolist()


def test_stop_strings_are_found_as_a_search_of_the_text_finds_them():
    draw, spellings = random.Random(0), [b"", b"a", b"b", b"ab", b"aab", b"cba", b"bbabc"]
    patterns = [b"abab", b"bc", b"aaa"]
    stops = Stops.of(patterns, spellings)
    rows = np.array([[draw.randrange(1, 7) for _ in range(6)] for _ in range(500)])

    def ends(row):
        text, last = b"".join(spellings[x] for x in row), len(spellings[row[-1]])
        return any(x in text[-(last + len(x) - 1) :] for x in patterns)

    assert jax.jit(stops.end_in)(rows[:, -stops.longest :]).tolist() == list(map(ends, rows))


@pytest.mark.ci
def test_a_row_ends_at_a_text_or_at_tokens():
    model, tokenizer = llama(vocab_size=90, num_layers=1), letters()
    [plain] = zoo.generate(model, [[3, 9]], 8, repetition_penalty=9.0).tolist()
    for stop in ([plain[2:4]], tokenizer.decode(plain[2:4])):
        options = {"stop": stop, "tokenizer": tokenizer, "repetition_penalty": 9.0, "eos_id": 89}
        assert zoo.generate(model, [[3, 9]], 8, **options).tolist() == [plain[:4] + [89] * 4]


def test_no_part_of_a_stop_string_is_shown():
    tokenizer, pieces = letters(), []
    stream = TextStream(tokenizer, pieces.append, tokenizer.encode("Q:"), [], ["\nQ:"])
    for token in tokenizer.encode("a\nb\nQ:c"):
        stream.add(np.array([token]))
    stream.close()
    assert "".join(pieces) == "Q:a\nb" and stream.new_text == "a\nb"


@pytest.mark.ci
@pytest.mark.parametrize("beams", [1, slow(2)])
def test_a_loss_makes_rollouts_from_its_padded_batch(beams):
    model, on = llama(num_layers=1), mesh(data=2, tensor=2)
    tokens, mask = np.array([[0, 0, 5], [7, 3, 9]]), np.array([[0, 0, 1], [1, 1, 1]], bool)
    options = {"num_beams": beams, "no_repeat_ngram_size": 1}

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def step(model, tokens, mask):
        new = zoo.generate(model, tokens, 4, mask, **options)
        return zoo.log_probabilities(model, new).sum(), new

    with jax.set_mesh(on):
        grads, new = step(zoo.shard(model, on), tokens, mask)
    assert new.tolist() == zoo.generate(model, [[5], [7, 3, 9]], 4, **options).tolist()
    assert np.abs(grads.embedding.weight).max() > 0


@pytest.mark.parametrize("is_ours", [True, False])
def test_log_probabilities_are_those_of_each_text_alone(is_ours, monkeypatch):
    monkeypatch.setattr("zoo._kernels.label_loss._CPU_LOGITS", 1)
    model, text = llama(num_layers=1), np.arange(20) * 7 % 50
    logits = eqx.filter_jit(model)(jnp.array(text))
    alone = np.array(jax.nn.log_softmax(logits))[np.arange(19), text[1:]]
    tokens = np.stack([np.pad(text, sides, constant_values=-1) for sides in ((3, 0), (0, 3))])
    scored = zoo.shard(model, mesh(tensor=2)) if is_ours else lambda tokens: model(tokens)
    found = zoo.log_probabilities(scored, tokens, tokens >= 0)
    np.testing.assert_allclose(found, [np.pad(alone, (3, 0)), np.pad(alone, (0, 3))], 1e-5)


def test_texts_of_different_lengths_must_be_padded_to_be_scored():
    with pytest.raises(zoo.UsageError, match="Pad them"):
        zoo.log_probabilities(llama(), PROMPTS)

"""What the first release wrote, with adapters and in low precision, opens and resumes."""

import json
import shutil

import equinox as eqx
import numpy as np
import pytest

import zoo
from tests.fixtures import format_1
from tests.helpers import arrays, assert_equal, cli


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.unpack_archive(format_1.HERE / "format-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.ci
@pytest.mark.parametrize("name", format_1.TRAININGS)
def test_a_checkpoint_opens_whole_and_goes_on(folder, name):
    saved = format_1.train(name, folder / name, 2)
    with np.load(folder / f"{name}.npz") as before:
        assert_equal(saved.model, list(before.values()))
    learned = any(x.any() for x in arrays(saved.opt_state[0].nu))
    assert saved.opt_state[0].count == 2 and learned == (name != "lora-with-a-new-head")
    state = format_1.train(name, folder / name, 4)
    pairs = zip(arrays(state.model), arrays(saved.model), strict=True)
    assert state.step == 4 and not all(np.array_equal(*pair) for pair in pairs)
    assert_equal(zoo.load_checkpoint(folder / name, eqx.filter_eval_shape(lambda: state)), state)


@pytest.mark.slow
def test_a_lora_run_generates_resumes_and_exports(folder):
    assert cli("generate", "run", "ab", "--max-new-tokens", 2).startswith("ab")
    last = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert "the newest of step 2" in cli(*format_1.TEXT_RUN.split())
    again = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert again == pytest.approx(last, rel=1e-2)
    cli("export", "run", "out")
    assert zoo.from_pretrained("out").config.vocab_size == 4


def test_numbers_that_it_did_not_store_give_a_warning(folder):
    state = eqx.tree_at(
        lambda s: s.model_state,
        format_1.train("bfloat16", None, 1),
        {"best": 9.0},
        is_leaf=lambda x: x is None,
    )
    with pytest.warns(UserWarning, match=r"has no model_state\.best, so the value in `like`"):
        zoo.load_checkpoint(folder / "bfloat16", state)

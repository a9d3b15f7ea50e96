import numpy as np
import pytest

import zoo
from tests.files import write

TEXT = "".join(f"Größe {i}, 語\n" for i in range(20_000))


def joined(source):
    return "".join(passage["text"] for passage in source)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(tmp_path, encoding):
    path = write(tmp_path / "a.txt", TEXT.replace("\n", "\r\n").encode(encoding))
    train, held_out = zoo.data.load_splits(path)
    assert len(train) > 1
    assert [joined(train), joined(held_out)] == [TEXT[: (n := int(0.9 * len(TEXT)))], TEXT[n:]]


def test_each_token_is_a_target_once():
    tokenizer = zoo.data.Tokenizer.of_characters(TEXT)
    windows = zoo.data.token_windows([{"text": TEXT[:40]}, {"text": TEXT[40:99]}], tokenizer, 16)
    (batch,) = zoo.data.batches(windows, 100, shuffle=False)
    counted = batch["targets"] >= 0
    assert tokenizer.decode(batch["targets"][counted]) == TEXT[1:99]
    assert tokenizer.decode(batch["tokens"][counted]) == TEXT[:98]
    np.testing.assert_array_equal(windows[2]["tokens"], batch["tokens"][2])
    with pytest.raises(ValueError, match="has no 'Z'"):
        tokenizer.encode("Z")


def test_bad_text(tmp_path):
    with pytest.raises(ValueError, match=r"a\.txt, line 3, is not UTF-8"):
        zoo.data.load(write(tmp_path / "a.txt", "a\nb\nGröße".encode("latin-1")))
    with pytest.raises(ValueError, match="holds no examples"):
        zoo.data.load(write(tmp_path / "a.txt", ""))

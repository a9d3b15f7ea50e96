"""Against files that the real TensorFlow and TFDS write here, without a connection."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import zoo
from tests.files import LABELS, PIXELS, assert_clean
from tests.helpers import command, script

WRITE = """
import sys, tensorflow as tf, tensorflow_datasets as tfds
from tests.files import LABELS, PIXELS, encoded
tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
image, label = tfds.features.Image(shape=(6, 6, 1)), tfds.features.ClassLabel(names=list("abc"))
examples = list(enumerate({"image": x[..., None], "label": y} for x, y in zip(PIXELS, LABELS)))
for name, kind in (("mnist", "tfrecord"), ("other", "array_record")):
    tfds.dataset_builders.store_as_tfds_dataset(
        name, "3.0.1", tfds.features.FeaturesDict({"image": image, "label": label}),
        {"train": examples, "test": examples[:4]}, data_dir=sys.argv[1], file_format=kind,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        disable_shuffling=True,
    )
with tf.io.TFRecordWriter(sys.argv[1] + "/plain.tfrec") as writer:
    for x, y in zip(PIXELS, LABELS):
        record = tf.train.Example()
        record.features.feature["image"].bytes_list.value.append(encoded(x))
        record.features.feature["class"].int64_list.value.append(y)
        writer.write(record.SerializeToString())

import jax, optax, zoo
builder = tfds.builder_from_directory(sys.argv[1] + "/mnist/3.0.1")
batches = tfds.as_numpy(builder.as_dataset("train", batch_size=5))
trainer = zoo.Trainer(lambda m, b, key: b["image"].mean(), optax.sgd(1), zoo.make_mesh())
state = trainer.init(jax.numpy.ones(1), key=jax.random.key(0))
print(trainer.evaluate(trainer.fit(state, batches), batches)["loss"])
"""
READ = """
import sys, zoo
from tests.files import LABELS, assert_clean
for name in ("tfds:mnist", "tfds:other", sys.argv[1] + "/mnist", sys.argv[1] + "/other/3.0.1"):
    train, test = zoo.data.load_splits(name)
    assert_clean(train), assert_clean(test, LABELS[:4])
    assert train.classes == ("a", "b", "c")
assert "tensorflow" not in sys.modules

# A data set that is not prepared yet: TensorFlow is told to leave accelerators alone first.
import types, tensorflow as tf, tensorflow_datasets as tfds
calls, prepared = [], tfds.builder_from_directory(sys.argv[1] + "/mnist/3.0.1")
tf.config.set_visible_devices = lambda *arguments: calls.append(arguments)
tfds.builder = lambda name: types.SimpleNamespace(
    info=prepared.info, data_dir="", download_and_prepare=lambda: calls.append(name)
)
assert_clean(zoo.data.load("tfds:absent"))
assert calls == [([], "GPU"), ([], "TPU"), "absent"], calls
"""


@pytest.mark.slow
def test_tfds_by_name_or_folder_in_both_formats(tmp_path):
    pytest.importorskip("importlib_resources", reason="needs the extra tfds")
    options = {"cwd": Path(__file__).parents[2], "TFDS_DATA_DIR": str(tmp_path)}
    assert float(script(WRITE, tmp_path, **options).split()[-1]) == pytest.approx(PIXELS.mean())
    script(READ, tmp_path, **options)
    assert_clean(zoo.data.load(tmp_path / "plain.tfrec"), LABELS)
    flags = ["--data", "tfds:mnist", "--epochs", "1", "--out", tmp_path / "run"]
    assert "512x36" in command("train", "mnist-dp", *flags, **options)


def test_without_the_extra_the_message_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ValueError, match=r"pip install .*\[tfds\]"):
        zoo.data.load("tfds:mnist")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TensorFlow's own
def test_tfds_labels_are_those_that_supervised_keys_names(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    pytest.importorskip("tensorflow", reason="needs the extra tfds")
    tfds = pytest.importorskip("tensorflow_datasets", reason="needs the extra tfds")
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    labels = {
        name: n
        for n, name in enumerate(["azimuth", "category", "elevation", "instance", "lighting"])
    }
    features = {name: tfds.features.ClassLabel(num_classes=5) for name in labels}
    tfds.dataset_builders.store_as_tfds_dataset(
        "toys",
        "1.0.0",
        tfds.features.FeaturesDict({"image": tfds.features.Image(shape=(4, 4, 1)), **features}),
        {"train": [(0, {"image": np.zeros((4, 4, 1), "u1"), **labels})]},
        data_dir=tmp_path,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
    )
    folder, found = tmp_path / "toys" / "1.0.0", {}
    info = json.loads((folder / "dataset_info.json").read_text())
    for name in labels:  # each in turn, since the features come in a random order
        info["supervisedKeys"] = {
            "tuple": {"items": [{"featureKey": "image"}, {"featureKey": name}]}
        }
        (folder / "dataset_info.json").write_text(json.dumps(info))
        assert tfds.builder_from_directory(folder).info.supervised_keys == ("image", name)
        found[name] = int(zoo.data.load(folder)[0]["label"])
    assert found == labels

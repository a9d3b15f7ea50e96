import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import zoo
from tests.helpers import cli, mlp

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
EMULATED = {
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9023",
    "TENSORSTORE_GCS_HTTP_URL": "http://127.0.0.1:9023",
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "EPATH_USE_TF": "false",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


@pytest.mark.slow
def test_a_run_in_a_bucket_survives_a_kill_exports_and_leaves_other_files_alone(tmp_path):
    """With no route but loopback, no client can find credentials or a metadata server."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    line = [*ISOLATED, sys.executable, "-m", "tests.runs.in_a_bucket", tmp_path]
    root = Path(__file__).parents[2]
    options = {"cwd": root, "env": os.environ | EMULATED, "timeout": 400}
    done = subprocess.run(line, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-5000:]


@pytest.mark.parametrize("url", ["s3://bucket/x", "hdfs://host/x", "gs:/bucket/x", "gs://"])
def test_another_url_is_refused_and_becomes_no_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    uses = [
        lambda: zoo.save_checkpoint(url, mlp()),
        lambda: zoo.data.rows(url),
        lambda: zoo.data.load(url),
        lambda: cli("train", "mnist-dp", "--out", url),
    ]
    for use in uses:
        with pytest.raises(zoo.UsageError, match="gs://"):
            use()
    assert not list(tmp_path.iterdir())

import pytest
from click.testing import CliRunner

from tests.helpers import cli
from zoo._cli.app import zoo as commands
from zoo._kernels.attention import forms

pytestmark = pytest.mark.slow


def test_it_reports_each_case_with_its_kernel():
    report = cli("selftest", "--only", "both ways")
    assert "whole scores, in bands" in report and report.endswith("1 of 1 passed.\n")


def test_it_fails_on_a_kernel_that_is_wrong(monkeypatch):
    right = forms.attend_on_cpus
    monkeypatch.setattr(forms, "attend_on_cpus", lambda *given: 1.5 * right(*given))
    result = CliRunner().invoke(commands, ["selftest", "--only", "window", "--dtype", "float32"])
    assert result.exit_code == 1 and "FAILED  packed texts" in result.stdout

"""The command for one's first minutes on real hardware."""

import sys

import click
import jax

from zoo._base import printable
from zoo._cli.devices import describe_devices, versions
from zoo._cli.recipes import cpu_option, start_devices
from zoo._sharding import describe
from zoo.testing import allowed_difference, run_case, selftest_cases


@click.command()
@click.option("--dtype", type=click.Choice(["bfloat16", "float32", "float16"]), default="bfloat16")
@click.option("--only", metavar="WORD", help="Run only the cases with this in their names.")
@cpu_option
def selftest(dtype: str, only: str | None, cpu_devices: int | None) -> None:
    """Train with every kernel and on every axis of the devices here, beside the reference.

    The output has no paths or names of yours, so you can send it as it is.
    """
    start_devices(None, cpu_devices, otherwise=2)
    cases = [case for case in selftest_cases() if only is None or only in case.name]
    if not cases:
        raise click.UsageError(f"No case has {only!r} in its name.")
    click.echo(", ".join(f"{name} {version}" for name, version in versions().items()))
    click.echo(f"On {describe_devices(jax.device_count())}, with products in {dtype}")
    click.echo(f"The loss and each gradient may differ by {allowed_difference(dtype):.0e}.\n")
    click.echo(f"{'':<8}{'case':<33}{'mesh':<19}{'differs':>8}{'a step':>11}  kernels")
    details, failed = [], 0
    for case in cases:
        fault, difference, seconds, kernels, notes = run_case(case, dtype)
        figures = (
            "" if fault else f"{difference:>8.1e}{1e3 * seconds:>8.1f} ms  {'; '.join(kernels)}"
        )
        click.echo(
            f"{'FAILED' if fault else 'ok':<8}{case.name:<33}{describe(case.mesh):<19}{figures}"
        )
        details += [f"{case.name}: {line}" for line in filter(None, [fault, *notes])]
        failed += fault is not None
    click.echo(
        printable("\n".join(["", *details, f"{len(cases) - failed} of {len(cases)} passed."]))
    )
    if failed:
        sys.exit(1)

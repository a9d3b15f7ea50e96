"""Commands that take a recipe, and with it the recipe's flags."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import jax
from jax.sharding import Mesh

from zoo._analysis import StepReport, annotation_code, plan, savings_of
from zoo._base import UsageError
from zoo._cli.devices import (
    DEFAULT_MESH,
    choose_mesh,
    devices_needed,
    offer_cpu_devices,
)
from zoo._cli.flags import options_for
from zoo._cli.process import keep_no_programs_by_host
from zoo._runs import (
    COPY,
    FORMAT,
    Recipe,
    RunDirectory,
    abstract_step,
    as_checkpoint,
    as_planned,
    build_recipe,
    hub_recipe,
    is_shipped,
    load_recipe,
    recipe_names,
    stand_in_for_base,
)
from zoo._sharding import Split, in_cluster, init_distributed, mesh_from, use_cpu_devices
from zoo.data import reading_of_format
from zoo.testing import why_not_accumulate

mesh_option = click.option(
    "--mesh", metavar="AXIS=N,...", help="For example data=2,tensor=2; for a recipe, also auto."
)
cpu_option = click.option(
    "--cpu-devices",
    type=click.IntRange(min=1),
    metavar="N",
    help="Run on N virtual CPU devices, even if there is an accelerator.",
)
trust_option = click.option(
    "--trust-code",
    is_flag=True,
    help="Run the recipe.py of a run that builds its own model, though you did not train it here.",
)


host_options = [
    click.option("--coordinator", metavar="HOST:PORT", help="Of process 0, with several hosts."),
    click.option(
        "--num-processes",
        type=click.IntRange(min=1),
        metavar="N",
        help="1 trains alone, in a cluster too.",
    ),
    click.option("--process-id", type=click.IntRange(min=0), metavar="I"),
]
_HOST_FLAGS = ("coordinator", "num_processes", "process_id")
_YIELDING = {"infer", "profile"}


def start_devices(
    mesh: str | None, cpu_devices: int | None, otherwise: int | None = None, hosts: int = 1
) -> None:
    if cpu_devices is not None:
        use_cpu_devices(cpu_devices)
    elif count := devices_needed(mesh) if mesh and mesh != "auto" else otherwise:
        offer_cpu_devices(-(-count // hosts))


@dataclasses.dataclass
class Chosen:
    """The recipe that a command line names."""

    name: str
    module: Any
    config: Any
    asked_mesh: str | None
    trust_code: bool = False
    inferred: dict[str, Split] = dataclasses.field(default_factory=dict)  # by --mesh auto
    copied_base: str | None = None  # a run's copy of the run that it started from
    stand_in: str | None = None  # for a run's base that is gone
    format: int = FORMAT  # of the run, which says how its data is read

    def go_on_with(self, run: RunDirectory) -> None:
        """Takes over what a run that has begun has settled."""
        if not run.has_progress:
            return
        self.config, self.stand_in = run.as_it_began(self.config), stand_in_for_base(run)
        self.format = run.record()["format"]
        if (base := run.base()) is not None and base.name == COPY:
            self.copied_base = base.location(run.path)

    @functools.cached_property
    def recipe(self) -> Recipe:
        if self.module is hub_recipe:
            return hub_recipe.build_for(self.name, self.config)
        config = self.config
        # Ours read more of a checkpoint than its weights. A user's may load a run by itself.
        if (is_shipped(self.name) or self.stand_in) and vars(config).get("pretrained"):
            config = dataclasses.replace(config, pretrained=self._checkpoint(config.pretrained))
        with reading_of_format(self.format):
            recipe = build_recipe(self.module, config)
        if recipe.pretrained is None:
            return recipe
        return dataclasses.replace(recipe, pretrained=self._checkpoint(recipe.pretrained))

    def _checkpoint(self, pretrained: str) -> str:
        return self.stand_in or self.copied_base or as_checkpoint(pretrained, self.trust_code)

    def plan(self, devices: Any, memory_limit: int | None, **options: Any) -> list[StepReport]:
        step = abstract_step(self.recipe, mesh_from({}))
        return plan(**step, devices=devices, memory_limit=memory_limit, **options)

    def _best(self, devices: Any, memory_limit: int | None, to_run: bool) -> StepReport:
        """The planner adds accumulation where memory needs it, but not every loss allows that."""
        best = self.plan(devices, memory_limit, infer=True)[0]
        if not to_run or best.accumulation_steps == self.recipe.accumulation_steps:
            return best
        if (reason := why_not_accumulate(as_planned(self.recipe, best), best.mesh)) is None:
            return best
        try:
            return self.plan(devices, memory_limit, infer=True, accumulate=False)[0]
        except UsageError as error:
            raise UsageError(
                f"The best meshes fit only with accumulation, which changes this loss: {reason}\n"
                "Use a smaller batch or more devices, or set accumulation_steps yourself."
            ) from error

    def on_mesh(
        self, devices: Any = None, memory_limit: int | None = None, to_run: bool = True
    ) -> tuple[Recipe, Mesh]:
        if self.asked_mesh == "auto":
            best = self._best(devices, memory_limit, to_run)
            recipe, self.inferred = as_planned(self.recipe, best), best.inferred
            if best.inferred and jax.process_index() == 0:
                code = annotation_code(best.inferred)
                click.echo(f"Applying tensor splits that were inferred:\n{code}", err=True)
            if (savings := savings_of(best)) and jax.process_index() == 0:
                click.echo(f"Saving memory with {savings}", err=True)
            return recipe, best.mesh
        preferred = getattr(self.module, "MESH", DEFAULT_MESH)
        mesh = choose_mesh(self.asked_mesh, preferred, devices)
        return self.recipe, mesh


class RecipeCommand(click.Command):
    """Passes a `Chosen` to its callback. `devices` is how many virtual ones it likes to have."""

    def __init__(self, *args: Any, devices: int | None = None, hosts: bool = False, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.devices = devices
        self.epilog = (
            f"RECIPE is one of {', '.join(recipe_names())}, or your own FILE.py. "
            "After its name, --help lists its own flags too."
        )
        self.params.insert(0, click.Argument(["recipe"]))
        for option in (mesh_option, cpu_option, trust_option, *(host_options if hosts else ())):
            option(self)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        ours = [p for p in super().get_params(ctx) if p.name not in ctx.meta.get("yielded", ())]
        return ours + ctx.meta.get("flags", [])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # The recipe decides which flags there are, and importing it may start JAX. So the recipe's
        # name and the devices are read first.
        lenient = {"ignore_unknown_options": True, "allow_extra_args": True}
        named_first = bool(args) and not args[0].startswith("-")
        ours = [p for p in self.params[1:] if not (named_first and p.name in _YIELDING)]
        early = click.Command(None, params=ours, add_help_option=False)
        known = early.make_context(None, list(args), **lenient)  # type: ignore[arg-type]
        if known.args and not known.args[0].startswith("-"):
            mesh, cpu_devices = known.params["mesh"], known.params["cpu_devices"]
            joining = {flag: known.params.get(flag) for flag in _HOST_FLAGS}
            is_alone = joining["num_processes"] == 1 and joining["coordinator"] is None
            is_asked = set(joining.values()) != {None}
            if "coordinator" in known.params and not is_alone and (is_asked or in_cluster()):
                keep_no_programs_by_host()
                init_distributed(**joining)
            hosts = joining["num_processes"] or 1
            start_devices(mesh, cpu_devices, self.devices or devices_needed(DEFAULT_MESH), hosts)
            name = known.args[0]
            if not is_shipped(name) and (Path(name) / "run.json").is_file():
                raise click.UsageError(f"{name} is a run. Name its recipe instead.", ctx)
            is_model = "topology" in known.params and not name.endswith(".py")
            is_model &= "/" in name or (Path(name) / "config.json").is_file()
            module = ctx.meta["module"] = hub_recipe if is_model else load_recipe(name)
            if cpu_devices is None:
                preferred = devices_needed(
                    DEFAULT_MESH if mesh == "auto" else getattr(module, "MESH", DEFAULT_MESH)
                )
                start_devices(mesh, None, self.devices or preferred, hosts)
            # These flags of ours yield to a recipe's field of the same name.
            own = {field.name for field in dataclasses.fields(module.Config)}
            ctx.meta["yielded"] = own & _YIELDING
            taken = {p.name or "" for p in self.params} - _YIELDING
            ctx.meta["flags"] = options_for(module.Config, taken)
            self.help = f"{self.help}\n\n{module.__doc__ or ''}"
        elif known.args and known.args[0] != "--help":
            raise click.UsageError(f"Name the recipe before its flags. {self.epilog}", ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        values, module = dict(ctx.params), ctx.meta["module"]
        config = module.Config(**{flag.name: values.pop(flag.name) for flag in ctx.meta["flags"]})
        values = {k: v for k, v in values.items() if k not in ("cpu_devices", *_HOST_FLAGS)}
        chosen = Chosen(
            values.pop("recipe"), module, config, values.pop("mesh"), values.pop("trust_code")
        )
        callback: Callable[..., Any] = self.callback  # type: ignore[assignment]
        return callback(chosen, **values)

"""The `latentgym` command."""

import pkgutil
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

import latentgym as lg
from latentgym.cli import options
from latentgym.cli.output import check_targets, route_messages_to_stderr, show, show_progress
from latentgym.envs.registry import CONTROLGYM_PLANTS, LINEAR_PDES, NONLINEAR_PDES, as_env, get_env_name
lazy from latentgym.comparisons.logs import compare_on_log
lazy from latentgym.evaluation.holdout import add_scores_to_verdict
lazy from latentgym.evaluation.predictions import load_with_log, monitor_log, tabulate_predictions, tabulate_smoothed
lazy from latentgym.evaluation.specs import as_estimator_specs
lazy from latentgym.io.writing import write_csv, write_signals, write_trajectory
lazy from latentgym.paper.experiments import reproduce as run_experiments
lazy from latentgym.paper.protocol import Protocol

app = typer.Typer(
    help="Learn a Kalman filter from one trajectory, compare it with the true one, and run it in a loop.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"latentgym {lg.__version__}")
        raise typer.Exit


@app.callback()
def _take_global_options(
    version: Annotated[bool, Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Declare the options that come before a command. Each acts through its own callback."""


@app.command("list")
def list_all() -> None:
    """Show the envs and estimators."""
    print("Envs\n  random (latentgym/RandomLDS-v0)\n  latentgym/Linear-v0, for your own system (Python only)")
    for kind, names in {
        "plants": CONTROLGYM_PLANTS,
        "linear PDEs": LINEAR_PDES,
        "nonlinear PDEs": NONLINEAR_PDES,
    }.items():
        print(f"  ControlGym's {kind} (latentgym/NAME-v0; they need ControlGym installed):")
        print(textwrap.fill(" ".join(names), 78, initial_indent="    ", subsequent_indent="    "))
    print("  Any other Gymnasium id, or module:id to import the module that registers it")
    print("Estimators", *lg.list_estimators(), sep="\n  ")


def _make_envs(targets: list[str], settings: list[str] | None) -> list[Any]:
    if any(":" in target for target in targets):
        sys.path.append(str(Path.cwd()))  # the module of module:id; last, so that it shadows no library
    names = CONTROLGYM_PLANTS if targets == ["all"] else targets
    return [as_env(name, **options.parse_env_settings(settings)) for name in names]


def _import_function(name: str) -> Any:
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        raise ValueError(f"Cannot find {name}: {error}") from None


def _is_file(target: str) -> bool:
    # In package.module:id the dot starts no file extension.
    return Path(target).is_file() or bool(Path(target.rpartition(":")[2]).suffix)


@app.command()
@options.expand_option_groups
def compare(
    context: Context,
    reading: dict[str, Any],
    settings: dict[str, Any],
    targets: Annotated[
        list[str] | None, Argument(help="Env names (random by default), or the log files of one experiment.")
    ] = None,
    estimators: options.Estimators = None,
    steps: options.Lengths = None,
    episodes: options.Episodes = None,
    seeds: options.Seeds = None,
    excitation: options.Excitation = "gaussian",
    feedback: Annotated[bool | None, Option(help="Collect under the true LQG; by default only if needed.")] = None,
    env_settings: options.EnvSettings = None,
    jobs: options.Jobs = None,
    cache: options.Cache = None,
    holdout: options.Holdout = None,
    json: options.Json = None,
    csv: options.Csv = None,
    plot: options.Plot = None,
    report: options.Report = None,
) -> None:
    """Fit every estimator on the same data, and score them side by side."""
    targets = targets or ["random"]
    files = [Path(target) for target in targets if _is_file(target)]
    check_targets([json, csv, plot, report], files)
    if files:
        options.refuse_options(context, ["env_settings"], "this applies to an env, not to logged data.")
        subject: Any = lg.read(targets, **reading)
    else:
        options.refuse_options(
            context, options.READ_OPTIONS, f"these apply to a log, and there is no file {targets[0]}."
        )
        subject = _make_envs(targets, env_settings)
    lengths = None if steps is None else options.parse_counts(steps, "--steps")
    with show_progress("Comparing") as progress:
        result = lg.compare(
            subject,
            options.split_names(*estimators or []),
            lengths,
            seeds,
            excitation=excitation,
            feedback=feedback,
            settings=settings,
            holdout=holdout,
            jobs=jobs,
            cache=cache,
            progress=progress,
            episodes=episodes,
        )
    show(result, json, csv, plot, report)


@app.command()
def collect(
    env: Annotated[str, Argument(help="An env's name.")],
    out: Annotated[Path, Option("--out", "--output", "-o", help="The .npz or .csv file to write.")],
    steps: options.Steps = None,
    episodes: options.Episodes = None,
    seed: int = 0,
    excitation: options.Excitation = "gaussian",
    scale: Annotated[float, Option(help="Multiplies the excitation.")] = 1.0,
    hold: Annotated[int | None, Option(help="The samples for which prbs holds each sign.")] = None,
    band: Annotated[tuple[float, float] | None, Option(help="The multisine's frequency range, in rad/s.")] = None,
    feedback: Annotated[bool, Option(help="Add the excitation to the true system's LQG.")] = False,
    env_settings: options.EnvSettings = None,
) -> None:
    """Write one excited trajectory of an env, or a numbered file for each episode."""
    paths = [out]
    if episodes is not None:
        paths = [out.with_stem(f"{out.stem}-{index:0{len(str(episodes - 1))}}") for index in range(episodes)]
    check_targets(paths)
    made = _make_envs([env], env_settings)[0]
    rollout: dict[str, Any] = {"scale": scale, "feedback": feedback, "hold": hold, "band": band}
    if episodes is None:
        runs = [lg.collect(made, steps, seed, excitation, **rollout)]
    else:
        runs = lg.collect_episodes(made, episodes, seed, excitation, max_steps=steps, **rollout)
    for run, path in zip(runs, paths, strict=True):
        write_trajectory(run, path)
    written = paths[0] if len(paths) == 1 else f"{paths[0]} ... {paths[-1]}"
    print(f"Wrote {sum(map(len, runs)):,} samples of {get_env_name(made)} to {written}")


@app.command()
@options.expand_option_groups
def fit(
    reading: dict[str, Any],
    settings: dict[str, Any],
    files: Annotated[list[Path], Argument(help="Log files; each is one run.")],
    out: Annotated[Path | None, Option("--out", "--output", "-o", help="The .npz file for the model.")] = None,
    estimator: Annotated[str, Option("--estimator", "-e", help="See `latentgym list`.")] = "learned-kalman",
    holdout: options.Holdout = None,
    report: options.Report = None,
) -> None:
    """Learn a filter from logs: score it on their tail, then fit it again on everything."""
    check_targets([out, report], files)
    runs = lg.read(files, **reading)
    specs = as_estimator_specs(estimator, settings)
    scores, final = compare_on_log(runs, specs, holdout), specs[0].fit(runs, None)[0]
    if scores.log_scores:
        add_scores_to_verdict(scores.log_scores, specs[0].label, final)
    print(scores, "", final.summary(), sep="\n")
    if out:
        final.save(out)
        print(f"\nSaved the model to {out}")
    if report:
        scores.report(report, final)


@app.command()
@options.expand_option_groups
def predict(
    reading: dict[str, Any],
    model: Annotated[Path, Argument(help="A file from `latentgym fit`.")],
    file: Annotated[Path, Argument(help="A log with the model's columns.")],
    out: Annotated[Path, Option("--out", "--output", "-o", help="The CSV file to write.")] = options.STDOUT,
    smooth: Annotated[bool, Option("--smooth", help="Write the outputs with gaps filled from both sides.")] = False,
    monitor: Annotated[
        bool, Option("--monitor", help="Report changes of the plant, and add the column `alarm`.")
    ] = False,
) -> None:
    """Write one-step predictions and predicted states for a log."""
    check_targets([out], [model, file])
    estimator, (run,) = load_with_log(model, [file], **reading, allow_absent_outputs=True)
    table = (tabulate_smoothed if smooth else tabulate_predictions)(estimator, run)
    if monitor:
        is_alarmed, lines = monitor_log(estimator, run)
        table.insert(table.shape[1], "alarm", is_alarmed.astype(int), allow_duplicates=True)
        print(*lines, sep="\n", file=sys.stderr)
    if out == options.STDOUT:
        write_csv(table, None)
    else:
        write_signals(table, out)


@app.command()
@options.expand_option_groups
def validate(
    reading: dict[str, Any],
    model: Annotated[Path, Argument(help="A file from `latentgym fit`.")],
    files: Annotated[list[Path], Argument(help="Logs with the model's columns; each is one run.")],
    horizons: Annotated[str, Option(help="Prediction horizons in samples, with commas between.")] = "1,10",
    json: options.Json = None,
    csv: options.Csv = None,
    plot: options.Plot = None,
    report: options.Report = None,
) -> None:
    """Score a saved model on new logs, without refitting it."""
    check_targets([json, csv, plot, report], [model, *files])
    estimator, runs = load_with_log(model, files, **reading)
    show(lg.validate_estimator(estimator, runs, options.parse_counts(horizons, "--horizons")), json, csv, plot, report)


@app.command()
def control(
    targets: Annotated[list[str], Argument(help="Env names, or `all` for ControlGym's 37 plants.")],
    estimators: options.Estimators = None,
    steps: options.Steps = None,
    episodes: options.Episodes = None,
    seeds: Annotated[int | None, Option(help="How many seeds: 3, or 1 for `all`.")] = None,
    controllers: Annotated[
        str, Option("--controllers", "--controller", "-c", help="lqg, mpc or module:function, with commas between.")
    ] = "lqg",
    output_weight: options.Weight = None,
    input_weight: options.Weight = None,
    scale: options.Scale = None,
    env_settings: options.EnvSettings = None,
    jobs: options.Jobs = None,
    cache: options.Cache = None,
    json: options.Json = None,
    csv: options.Csv = None,
    plot: options.Plot = None,
) -> None:
    """Run each estimator's controller on the true plant, under the same noise."""
    check_targets([json, csv, plot])
    factories = {
        name: _import_function(name) if ":" in name else name for name in options.split_names(controllers) or []
    }
    is_all = targets == ["all"]
    chosen = options.split_names(*estimators or []) or (["kalman", "learned-kalman"] if is_all else None)
    with show_progress("Running loops") as progress:
        result = lg.compare_control(
            _make_envs(targets, env_settings),
            chosen,
            steps,
            (1 if is_all else 3) if seeds is None else seeds,
            output_weight=output_weight,
            input_weight=input_weight,
            scale="auto" if scale is None else scale,
            jobs=jobs,
            cache=cache,
            progress=progress,
            episodes=episodes,
            controllers=factories,
        )
    show(result, json, csv, plot, None)


@app.command()
def compare_online(
    targets: Annotated[list[str] | None, Argument(help="Names of linear envs; random by default.")] = None,
    estimators: Annotated[
        list[str] | None, Option("--estimators", "--estimator", "-e", help="Names, in place of the three defaults.")
    ] = None,
    steps: Annotated[int, Option(help="The last step.")] = 20_000,
    initial_steps: Annotated[int, Option(help="Samples in the first fit.")] = 500,
    seeds: Annotated[int, Option(help="How many seeds.")] = 3,
    gain_change: Annotated[float | None, Option(help="Multiplies the inputs' gain halfway through.")] = None,
    output_weight: options.Weight = None,
    input_weight: options.Weight = None,
    scale: options.Scale = None,
    env_settings: options.EnvSettings = None,
    jobs: options.Jobs = None,
    cache: options.Cache = None,
    json: options.Json = None,
    csv: options.Csv = None,
    plot: options.Plot = None,
) -> None:
    """Learn while running, and sum the regret against the true filter and LQG."""
    check_targets([json, csv, plot])
    with show_progress("Learning online") as progress:
        result = lg.compare_online(
            _make_envs(targets or ["random"], env_settings),
            options.split_names(*estimators or []),
            steps,
            seeds,
            initial_steps=initial_steps,
            gain_change=gain_change,
            output_weight=output_weight,
            input_weight=input_weight,
            scale="auto" if scale is None else scale,
            jobs=jobs,
            cache=cache,
            progress=progress,
        )
    show(result, json, csv, plot, None)


@app.command()
def export(
    file: Annotated[Path, Argument(help="A saved model or LQG.")],
    out: Annotated[Path, Option("--out", "--output", "-o", help="The C file to write.")],
    precision: Annotated[str, Option(help="double or float.")] = "double",
) -> None:
    """Write a model's filter, or an LQG, as C99 without dependencies."""
    check_targets([out], [file])
    lg.export_c(lg.load(file), out, precision)  # type: ignore[arg-type]
    print(f"Wrote {out}")


@app.command()
def reproduce(
    experiments: Annotated[
        list[str] | None,
        Argument(
            help="Any of width, recovery, complexity, truncation, landscape, rates, excitation, horizon, noise, "
            "larger. Only when named: sequence, in-context, nonlinear."
        ),
    ] = None,
    solver: Annotated[str, Option(help="exact, or adam for the authors' training.")] = "exact",
    out: Annotated[Path, Option("--out", "--output", "-o", help="The directory for tables and figures.")] = Path(
        "results"
    ),
    seeds: Annotated[int | None, Option(min=1, help="How many seeds, in place of each experiment's own.")] = None,
    jobs: options.Jobs = None,
    cache: options.Cache = None,
) -> None:
    """Run the paper's experiments, and tests of its theory."""
    for result in run_experiments(experiments, Protocol(solver, seeds, jobs, cache), out):
        print(result, end="\n\n", flush=True)
    print(f"Tables and figures are in {out}")


def main() -> None:
    """Run the command line. Bad input ends with its cause on standard error, not with a traceback."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    route_messages_to_stderr()
    try:
        app(options.insert_default_paths(sys.argv[1:]), prog_name="latentgym")
    except (ValueError, ImportError, OSError, MemoryError) as error:
        sys.exit(f"Error: {str(error) or 'there is not enough memory.'}")

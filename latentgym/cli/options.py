"""The options that commands share, and their conversion to Python arguments."""

import csv
import functools
import inspect
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

type Command = Callable[..., None]

_log_option = functools.partial(Option, rich_help_panel="Reading a log (inferred if left out)")
_size_option = functools.partial(Option, rich_help_panel="Sizes (chosen from the data if left out)")
_fit_option = functools.partial(Option, rich_help_panel="Fitting (decided from the data if left out)")
_OUT = "Output"

Holdout = Annotated[float | None, Option(help="The share of a log that is scored.", show_default="1/3")]
Json = Annotated[Path | None, Option("--json", help="Write JSON; with no path, print it.", rich_help_panel=_OUT)]
Csv = Annotated[Path | None, Option("--csv", help="Write the table; with no path, print it.", rich_help_panel=_OUT)]
Plot = Annotated[Path | None, Option(help="Write a figure (.png, .svg or .pdf).", rich_help_panel=_OUT)]
Report = Annotated[Path | None, Option(help="Write a self-contained HTML page.", rich_help_panel=_OUT)]

Estimators = Annotated[
    list[str] | None,
    Option("--estimators", "--estimator", "-e", help="Names, with commas between; all but the neural ones by default."),
]
Steps = Annotated[int | None, Option(help="Length of the trajectory.", show_default="10000")]
Lengths = Annotated[str | None, Option(help="Training length, or several: 1000,10000.", show_default="10000")]
Episodes = Annotated[int | None, Option(help="Collect this many episodes.")]
Seeds = Annotated[int | None, Option(help="How many seeds.", show_default="5")]
Weight = Annotated[float | None, Option(help="In the LQG's cost; by default the env's own cost, or 1.")]
Scale = Annotated[float | None, Option(help="Multiplies the excitation; suited to the plant if left out.")]
Excitation = Annotated[str, Option(help="gaussian, prbs, multisine, chirp, ramp or ramp-sine.")]
EnvSettings = Annotated[list[str] | None, Option("--set", help="An env argument, such as noise_cov=0.05.")]
Jobs = Annotated[int | None, Option(help="Worker processes.")]
Cache = Annotated[Path | None, Option(help="A directory from which an interrupted run resumes.")]

STDOUT = Path("-")


def split_names(*texts: str | None) -> list[str] | None:
    """Return comma-separated names; quotes protect a comma within one."""
    cells = [cell.strip() for text in texts if text for cell in next(csv.reader([text]))]
    return [cell for cell in cells if cell] or None


def collect_reading(
    inputs: Annotated[str | None, _log_option(help="Input columns, by name or 0-based position: Q1,Q2.")] = None,
    outputs: Annotated[str | None, _log_option(help="Output columns.")] = None,
    time: Annotated[str | None, _log_option(help="The time column.")] = None,
    no_time: Annotated[bool, _log_option("--no-time", help="Take the rows as evenly spaced.")] = False,
    time_unit: Annotated[str | None, _log_option(help="Of the time column: ns, us, ms, s, min, h or d.")] = None,
    time_format: Annotated[str | None, _log_option(help="Of timestamps, such as '%d.%m.%Y %H:%M:%S'.")] = None,
    timezone: Annotated[str | None, _log_option(help="Of local timestamps, such as Europe/Berlin.")] = None,
    dt: Annotated[float | None, _log_option(help="The sample time in seconds.")] = None,
    resample: Annotated[bool, _log_option("--resample", help="Put uneven data on one grid of --dt.")] = False,
    header_row: Annotated[int | None, _log_option(help="The row with the names, from 1; 0 for none.")] = None,
    delimiter: Annotated[str | None, _log_option(help="One character, tab or space.")] = None,
    decimal: Annotated[str | None, _log_option(help="The decimal mark.")] = None,
    encoding: Annotated[str | None, _log_option(help="Of a text file, such as shift_jis.")] = None,
    sheet: Annotated[str | None, _log_option(help="A workbook's sheet.")] = None,
) -> dict[str, Any]:
    """Return the arguments of `lg.read`."""
    arguments = locals()
    if arguments.pop("no_time") and time:
        raise ValueError("Give --time or --no-time, not both.")
    return arguments | {"inputs": split_names(inputs), "outputs": split_names(outputs), "time": not no_time and time}


def collect_settings(
    order: Annotated[int | None, _size_option(help="States of learned-kalman and ho-kalman.")] = None,
    history: Annotated[int | None, _size_option(help="Past samples in the regression.")] = None,
    horizon: Annotated[int | None, _size_option(help="Future outputs of two-layer-ar.")] = None,
    hidden: Annotated[int | None, _size_option(help="Hidden units of two-layer-ar.")] = None,
    feedthrough: Annotated[bool | None, _fit_option(help="Whether outputs may depend on their row's inputs.")] = None,
    feedthrough_inputs: Annotated[str | None, _fit_option(help="The only inputs with feedthrough: Q1,Q2.")] = None,
    intercept: Annotated[bool | None, _fit_option(help="Fit an operating point, or take it as zero.")] = None,
    polish: Annotated[bool | None, _fit_option(help="Refine the regression's model (default).")] = None,
    remove_spikes: Annotated[bool | None, _fit_option(help="Treat outliers as missing (default).")] = None,
    method: Annotated[str | None, _fit_option(help="state-space, box-jenkins or arx; by default all compete.")] = None,
    delays: Annotated[
        str | None, _fit_option(help='Dead times in samples: "1,3;7,?" has a row per output, and ? where unknown.')
    ] = None,
    gain_signs: Annotated[
        str | None, _fit_option(help='Signs of the gains, laid out like --delays: "+,-;0,?". 0 is no path.')
    ] = None,
) -> dict[str, Any]:
    """Return the estimator's arguments; None leaves one at its default."""
    arguments = locals()
    if arguments.pop("feedthrough_inputs") is not None and feedthrough is not None:
        raise ValueError("Give --feedthrough or --feedthrough-inputs, not both.")
    tables = {name: parse_pair_table(arguments[name], name) for name in ("delays", "gain_signs")}
    return arguments | tables | {"feedthrough": split_names(feedthrough_inputs) or feedthrough}


OPTION_GROUPS: dict[str, Callable[..., dict[str, Any]]] = {"reading": collect_reading, "settings": collect_settings}
READ_OPTIONS = tuple(inspect.signature(collect_reading).parameters)


def expand_option_groups(command: Command) -> Command:
    """Return `command` with the options of a group in place of each parameter that `OPTION_GROUPS` names."""
    signature = inspect.signature(command)
    groups = {
        name: inspect.signature(collect) for name, collect in OPTION_GROUPS.items() if name in signature.parameters
    }

    @functools.wraps(command)
    def run_command(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = OPTION_GROUPS[name](*[given.pop(option) for option in group.parameters])
        command(**given)

    parameters = [parameter for name, parameter in signature.parameters.items() if name not in groups]
    parameters += [parameter for group in groups.values() for parameter in group.parameters.values()]
    vars(run_command)["__signature__"] = signature.replace(parameters=parameters)
    return run_command


def parse_pair_table(text: str | None, name: str) -> list[Any] | None:
    """Return the rows of a table such as "1,3;7,?". A single row stands for all outputs, and is returned flat.

    Raises:
        ValueError: if a cell is not a number, a sign or "?".
    """
    if text is None:
        return None
    symbols = {"?": None, "none": None} | ({"+": 1, "-": -1} if name == "gain_signs" else {})
    cells = [[cell.strip().lower() for cell in row.split(",")] for row in text.split(";")]
    try:
        rows = [[symbols[cell] if cell in symbols else float(cell) for cell in row] for row in cells]
    except ValueError:
        flag = "--" + name.replace("_", "-")
        raise ValueError(
            f"{flag} takes a number or ? for each input, with commas between them and semicolons between the outputs, "
            f'as in "1,0;?,1"; not {text!r}.'
        ) from None
    return rows if len(rows) > 1 else rows[0]


def refuse_options(context: Context, names: Iterable[str], reason: str) -> None:
    """Raise ValueError if the command line sets any of the parameters `names`."""
    flags = [
        parameter.opts[0]
        for parameter in context.command.params
        if parameter.name in names and context.params[parameter.name] not in (parameter.default, (), [])
    ]
    if flags:
        raise ValueError(f"{', '.join(flags)}: {reason}")


def parse_counts(text: str, flag: str) -> list[int]:
    """Return the numbers in `text`, such as "1000,10000", which was given for the option `flag`."""
    try:
        return [int(count) for count in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag} takes whole numbers with commas between, not {text!r}.") from None


def parse_env_settings(pairs: list[str] | None) -> dict[str, Any]:
    """Return the arguments in `pairs` of the form name=value. A value that is not JSON stays text."""
    settings = {}
    for pair in pairs or []:
        name, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"--set takes name=value, not {pair!r}.")
        try:
            settings[name] = json.loads(text)
        except ValueError:
            settings[name] = text
    return settings


def insert_default_paths(arguments: list[str]) -> list[str]:
    """Let --json, --csv and --plot stand without a path, which Typer cannot express."""
    defaults = {"--json": "-", "--csv": "-", "--plot": "plot.png"}
    completed = []
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        completed.append(argument)
        if argument in defaults and following.startswith("-") and following != "-":
            completed.append(defaults[argument])
    return completed

"""The options that commands share, and their conversion to Python arguments."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

_LOG, _OUT, _SIZES = "Reading a log", "Output", "Sizes (chosen from the data if left out)"

Inputs = Annotated[str | None, Option(help="Input columns, by name or 0-based position: Q1,Q2.", rich_help_panel=_LOG)]
Outputs = Annotated[str | None, Option(help="Output columns.", rich_help_panel=_LOG)]
Time = Annotated[str | None, Option(help="The time column; found if left out.", rich_help_panel=_LOG)]
NoTime = Annotated[bool, Option("--no-time", help="Take the rows as evenly spaced.", rich_help_panel=_LOG)]
Dt = Annotated[float | None, Option(help="The sample time in seconds.", rich_help_panel=_LOG)]
Decimal = Annotated[str | None, Option(help="The decimal mark, if the file leaves it unclear.", rich_help_panel=_LOG)]
Resample = Annotated[bool, Option("--resample", help="Put uneven data on one grid of --dt.", rich_help_panel=_LOG)]
Sheet = Annotated[str | None, Option(help="A workbook's sheet.", rich_help_panel=_LOG)]
Holdout = Annotated[
    float | None, Option(help="The share of a log that is scored.", show_default="1/3", rich_help_panel=_LOG)
]

Order = Annotated[int | None, Option(help="States of learned-kalman and ho-kalman.", rich_help_panel=_SIZES)]
History = Annotated[int | None, Option(help="Past samples in the regression.", rich_help_panel=_SIZES)]
Horizon = Annotated[int | None, Option(help="Future outputs of two-layer-ar.", rich_help_panel=_SIZES)]
Hidden = Annotated[int | None, Option(help="Hidden units of two-layer-ar.", rich_help_panel=_SIZES)]

_FIT = "Fitting (decided from the data if left out)"
Feedthrough = Annotated[
    bool | None, Option(help="Whether outputs may depend on the same row's inputs.", rich_help_panel=_FIT)
]
FeedthroughInputs = Annotated[str | None, Option(help="The only inputs with feedthrough: Q1,Q2.", rich_help_panel=_FIT)]
Intercept = Annotated[bool | None, Option(help="Fit an operating point, or take it as zero.", rich_help_panel=_FIT)]
Polish = Annotated[bool | None, Option(help="Refine the regression's model (default).", rich_help_panel=_FIT)]
Method = Annotated[
    str | None, Option(help="state-space, box-jenkins or arx; by default all three compete.", rich_help_panel=_FIT)
]
Delays = Annotated[
    str | None,
    Option(help='Dead times in samples: "1,3;7,?" has a row per output, and ? where unknown.', rich_help_panel=_FIT),
]
GainSigns = Annotated[
    str | None,
    Option(help='Signs of the gains, laid out like --delays: "+,-;0,?". 0 is no path.', rich_help_panel=_FIT),
]
RemoveSpikes = Annotated[bool | None, Option(help="Treat outliers as missing (default).", rich_help_panel=_FIT)]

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
READ_OPTIONS = ("inputs", "outputs", "time", "no_time", "dt", "decimal", "resample", "sheet")


def split_names(*texts: str | None) -> list[str] | None:
    """Return comma-separated names; quotes protect a comma within one."""
    cells = [cell.strip() for text in texts if text for cell in next(csv.reader([text]))]
    return [cell for cell in cells if cell] or None


def get_read_arguments(context: Context) -> dict[str, Any]:
    """Return the arguments of `lg.read` that the command was given."""
    given = context.params
    if given["no_time"] and given["time"]:
        raise ValueError("Give --time or --no-time, not both.")
    arguments = {name: given[name] for name in READ_OPTIONS if name != "no_time"}
    arguments |= {name: split_names(given[name]) for name in ("inputs", "outputs")}
    return arguments | {"time": False} if given["no_time"] else arguments


def get_fit_settings(context: Context) -> dict[str, Any]:
    """Return the estimator's arguments; None leaves one at its default."""
    given = context.params
    if given["feedthrough"] is not None and given["feedthrough_inputs"] is not None:
        raise ValueError("Give --feedthrough or --feedthrough-inputs, not both.")
    names = ("order", "history", "horizon", "hidden", "intercept", "polish", "remove_spikes", "method")
    feedthrough = split_names(given["feedthrough_inputs"]) or given["feedthrough"]
    tables = {name: parse_pair_table(given[name], name) for name in ("delays", "gain_signs")}
    return {name: given[name] for name in names} | tables | {"feedthrough": feedthrough}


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
    try:
        return [int(count) for count in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag} takes whole numbers with commas between, not {text!r}.") from None


def parse_env_settings(pairs: list[str] | None) -> dict[str, Any]:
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
    """Lets --json, --csv and --plot stand without a path, which Typer cannot express."""
    defaults, completed = {"--json": "-", "--csv": "-", "--plot": "plot.png"}, []
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        completed.append(argument)
        if argument in defaults and following.startswith("-") and following != "-":
            completed.append(defaults[argument])
    return completed

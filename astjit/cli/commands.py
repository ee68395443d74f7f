"""The commands and their options. Each imports its own machinery, so that the others start fast."""

import contextlib
import io
import sys
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import astjit
from astjit.cli.terminal import UsageError, print_source, with_deep_stack
from astjit.diagnostics.render import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


class Format(str, Enum):
    text = "text"
    json = "json"
    github = "github"
    sarif = "sarif"


@contextlib.contextmanager
def _usage_errors() -> Iterator[None]:
    """End the command with one line and status 2 at a UsageError."""
    try:
        yield
    except UsageError as error:
        print(f"astjit: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2) from None


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"astjit {astjit.__version__}")
        raise typer.Exit


@app.callback()
def start(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """See and check how astjit converts PaddlePaddle code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # files and pipes get UTF-8, which is what Python reads source as
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


@app.command()
def check(
    paths: Annotated[list[str], Argument(metavar="PATH[:FUNCTION]", help="Files, notebooks and folders.")],
    output_format: Annotated[Format, Option("--format", help="How to print the findings.")] = Format.text,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    ignore: Annotated[list[str] | None, Option(metavar="CODES", help="Leave out these codes, comma-separated.")] = None,
    baseline: Annotated[Path | None, Option(metavar="FILE", help="Leave out the findings that FILE accepts.")] = None,
    write_baseline: Annotated[bool, Option("--write-baseline", help="Accept the present findings.")] = False,
    config: Annotated[Path | None, Option(metavar="FILE", help="Read [tool.astjit] from FILE.")] = None,
) -> None:
    """Report what will not convert, without running anything.

    FILE:FUNCTION, as in assigner.py:Assigner.assign, checks that function as if it were compiled.

    Exit status: 1 for errors, 2 for bad usage or a file that cannot be read, otherwise 0.
    """
    from astjit.cli import check, settings

    with _usage_errors():
        found = settings.find(paths, config)
        codes = [code for option in ignore or () for code in option.split(",") if code]
        ignored = found.ignore + settings.known_codes(codes, "--ignore")
        found = replace(found, strict=strict or found.strict, ignore=ignored, baseline=baseline or found.baseline)
        raise typer.Exit(with_deep_stack(lambda: check.check(paths, found, output_format.value, write_baseline)))


@app.command()
def dump(
    target: Annotated[
        str | None, Argument(metavar="FILE[:FUNCTION]", help="As in model.py:Net.forward, or inference.json.")
    ] = None,
    after: Annotated[str | None, Option(metavar="PASS", help="Stop after this pass.")] = None,
    diff: Annotated[bool, Option("--diff", help="Show the change as a unified diff.")] = False,
    types: Annotated[bool, Option("--types", help="Show what inference concluded, line by line.")] = False,
    list_passes: Annotated[bool, Option("--list-passes", help="List the passes in their order.")] = False,
) -> None:
    """Print the rewritten source, without running anything. An exported model is printed as Python."""
    from astjit.analysis.files import Unreadable
    from astjit.cli import dump

    with _usage_errors():
        if list_passes:
            print(dump.list_passes())
            return
        if target is None:
            raise UsageError("dump needs FILE[:FUNCTION], or --list-passes")
        try:
            print_source(with_deep_stack(lambda: dump.dump(target, after, diff, types)), "diff" if diff else "python")
        except Unreadable as error:
            raise UsageError(str(error)) from None
        except RecursionError:
            raise UsageError(f"{target}: the file and its imports are nested too deeply") from None


@app.command()
def rule(
    code: Annotated[str | None, Argument(help="As in AJ201. Without one, the rules are listed.")] = None,
    everything: Annotated[bool, Option("--all", help="Explain every rule.")] = False,
) -> None:
    """Explain a diagnostic."""
    from astjit.cli import manual, settings
    from astjit.diagnostics.rules import RULES

    with _usage_errors():
        if code:
            print_source(manual.page(RULES[settings.known_codes([code], "rule")[0]]), "markdown")
        else:
            print(manual.all_pages() if everything else manual.index())


@app.command()
def cache(clear: Annotated[bool, Option("--clear", help="Remove all that it holds.")] = False) -> None:
    """Show where compiled code is kept between processes, and how much there is."""
    from astjit.cache import store

    with _usage_errors():
        try:
            folder, sizes = store.location(), [size for size, _ in store.entries()]
            if clear:
                store.trim(0)
        except (OSError, RuntimeError) as error:
            raise UsageError(f"the cache cannot be {'cleared' if clear else 'read'}: {error}") from None
    amount = f"{len(sizes):,} {'entry' if len(sizes) == 1 else 'entries'}, {sum(sizes) / 2**20:.1f} MiB"
    print(
        f"{printable(str(folder))}: " + (f"removed {amount}" if clear else f"{amount} of {store.MAX_BYTES >> 20} MiB")
    )


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, Argument(help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, Argument(help="Passed to the script.")] = None,
    is_module: Annotated[bool, Option("-m", help="Run a module, as `python -m` does.")] = False,
    compiles: Annotated[bool, Option("--compile", help="Compile its outermost Layers and predictors.")] = False,
    verify: Annotated[bool, Option("--verify", help="Compare every region with its eager run.")] = False,
    max_breaks: Annotated[
        int | None, Option(min=0, metavar="N", help="Fail if over N statements leave the graph.")
    ] = None,
) -> None:
    """Run a script, and report what was compiled and where a native crash happened.

    The script's exit status passes through. Options go before SCRIPT.
    """
    from astjit.cli import run

    with _usage_errors():
        raise typer.Exit(run.run(script, arguments or [], is_module, compiles, verify, max_breaks))

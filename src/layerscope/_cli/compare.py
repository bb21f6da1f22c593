"""The ``layerscope compare`` command."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar

import typer

from layerscope._cli.options import (
    AsJson,
    Command,
    Exclude,
    Names,
    Scheduler,
    StorageOptions,
    parse_storage_options,
)
from layerscope._cli.output import (
    FAULTS_FOUND,
    ignoring_closed_pipe,
    print_json,
    print_stderr,
    print_view,
)
from layerscope._errors import UsageError
from layerscope._util.output_files import local_path

_REPORTS = (".html", ".md")

Target = Annotated[str, typer.Argument(metavar="TARGET", help="What is being checked.")]
Reference = Annotated[str, typer.Argument(metavar="REFERENCE", help="What it should match.")]
Similarity = Annotated[
    str | None,
    typer.Option("--tolerance", "-t", metavar="C,E", help="Least cosine and euclid: 0.99,0.90."),
]
Atol = Annotated[
    float | None,
    typer.Option("--atol", "--abs_tol", "-a", metavar="X", help="Error allowed in each element."),
]
Rtol = Annotated[
    float | None,
    typer.Option("--rtol", "--rel_tol", "-r", metavar="X", help="Likewise, as a share of it."),
]
Renames = Annotated[
    list[str] | None,
    typer.Option("--rename", metavar="OLD=NEW", help="A target's name or prefix. May be repeated."),
]
Verbose = Annotated[
    int,
    typer.Option(
        "--verbose",
        "-v",
        metavar="[0-4]",
        min=0,
        max=4,
        help="0: the verdict. 1: a short table. 2: every tensor. "
        "3, or no number: also the worst elements of failures. 4: of all.",
    ),
]
Summary = Annotated[bool, typer.Option("--summary", "-s", help="Only the verdict, as with -v 0.")]
Info = Annotated[bool, typer.Option("--info", "-i", help="List every tensor's dtype and shape.")]
Dump = Annotated[
    int | None,
    typer.Option("--dump", "-d", metavar="[N]", help="List the N worst elements, or 10."),
]
Output = Annotated[
    str | None,
    typer.Option(
        "--output",
        "--output_dir",
        "-o",
        metavar="PATH",
        help="Write a report: a .html or .md file, or a folder for it.",
    ),
]
FileName = Annotated[
    str | None,
    typer.Option("--output_fn", "-f", metavar="NAME", help="The report's name in that folder."),
]


class CompareCommand(Command):
    """A command whose ``-v`` and ``-d`` may be given without a number.

    Typer has no options whose value may be left out, so the default is filled in before parsing.
    """

    when_bare: ClassVar = {"-v": "3", "--verbose": "3", "-d": "10", "--dump": "10"}

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        filled = []
        for word, following in pairwise([*args[:end], ""]):
            filled.append(word)
            if word in self.when_bare and not following.removeprefix("-").isdecimal():
                filled.append(self.when_bare[word])
        return super().parse_args(ctx, filled + args[end:])


def compare(
    target: Target,
    reference: Reference,
    names: Names = None,
    tolerance: Similarity = None,
    atol: Atol = None,
    rtol: Rtol = None,
    renames: Renames = None,
    exclude: Exclude = None,
    verbose: Verbose = 1,
    summary: Summary = False,
    info: Info = False,
    dump: Dump = None,
    output: Output = None,
    file_name: FileName = None,
    as_json: AsJson = False,
    storage: StorageOptions = None,
    scheduler: Scheduler = None,
) -> None:
    """Compare two tensor files or runs, and name the first difference.

    With no tolerance, a tensor passes if rounding in its dtypes explains the difference. The exit
    status is 1 if any fails, or if anything that may hold a tensor could not be read.
    """
    rename, report = _parse_renames(renames), _report_path(output, file_name)
    from layerscope._api.compare import compare
    from layerscope._compare.report import terminal as view
    from layerscope._compare.tensors.metrics import WORST

    result = compare(
        target,
        reference,
        tolerance=tolerance,
        atol=atol,
        rtol=rtol,
        rename=rename,
        names=names or None,
        exclude=exclude,
        worst=WORST if dump is None else dump,
        storage_options=parse_storage_options(storage),
        client=scheduler,
    )
    if report is not None:
        from layerscope._compare.report.page import write_report

        write_report(result, report, draw_passed=bool(names))
        print_stderr(f"Wrote {report}")
    level = view.VERDICT_ONLY if summary else max(verbose, view.WHOLE_TABLE) if info else verbose
    with ignoring_closed_pipe():
        if as_json:
            print_json(view.as_json(result))
        else:
            print_view(view.ComparisonView(result, level, info, elements=dump is not None))
    if not result.passed:
        raise typer.Exit(FAULTS_FOUND)


def _parse_renames(pairs: list[str] | None) -> dict[str, str] | None:
    parts = [pair.partition("=") for pair in pairs or ()]
    if not all(equals for _, equals, _ in parts):
        raise UsageError("--rename takes OLD=NEW, as in encoder.=backbone.")
    return {old: new for old, _, new in parts} or None


def _report_path(given: str | None, file_name: str | None) -> Path | None:
    """Return the report's file from ``-o`` and ``-f``, or None if neither was given."""
    output = None if given is None else local_path(given, "-o")
    if file_name is not None:
        if not (name := local_path(file_name, "-f")).name:
            raise UsageError(f"-f takes the report's name, not {file_name!r}. -o takes a folder.")
        return (output or Path()) / (name if name.suffix.lower() in _REPORTS else f"{name}.md")
    if output is None or output.suffix.lower() in _REPORTS:
        return output
    if output.suffix[1:].isalpha() and not output.is_dir():
        raise UsageError(f"A report is a .html or .md file, not {output.suffix}. Or use --json.")
    return output / "compare_report.md"

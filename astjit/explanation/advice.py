"""The few lines that open a report: where the time goes, and what a user might change."""

from collections.abc import Iterator

from astjit.diagnostics.render import counted
from astjit.explanation.profile import Cost, Part, Profile, Times, duration, place
from astjit.explanation.report import Report

_MOST_FINDINGS = 3
_NOTABLE = 0.03  # of a call's time
_NOTABLE_GUARDS = 0.15
_NEARLY_ALL = 0.8  # naming a Layer that takes more tells nothing
_LEAST_LISTED = 0.002


def headline(report: Report) -> str:
    profile = report.profile
    parts = ", ".join(f"{profile.share(spent):.0%} {part.value}" for part, spent in profile.times.parts.items())
    backward = f"; {profile.share(profile.times.backward):.0%} is backward" * bool(profile.times.backward)
    return f"{duration(profile.times.total)} a call: {parts}{backward}"


def findings(report: Report) -> list[str]:
    """The dearest things that are not native, and then the dearest line and Layer that are."""
    profile = report.profile
    dear = sorted((found for found in _not_native(report) if profile.share(found[0]) >= _NOTABLE), reverse=True)
    found = [*dear, *_native(report)][:_MOST_FINDINGS]
    lines = [f"{profile.share(seconds):4.0%} {words}" for seconds, words in found]
    if not report.is_warm:
        cause = f": {report.recompilations[-1]}" if report.recompilations else ""
        lines.insert(0, f"still recording or compiling after {counted(report.calls, 'call')}{cause}")
    return lines


def _not_native(report: Report) -> Iterator[tuple[float, str]]:
    profile = report.profile
    for cost in profile.left_to_paddle:
        yield cost.seconds, f"{place(cost.location)} `{cost.label}` stays in Paddle: {cost.reason}"
    for line in report.python_lines:
        yield profile.lines.get(line.location, Times()).python, f"{place(line.location)} runs as Python: {line}"
    if profile.share(profile.times.guards) >= _NOTABLE_GUARDS:
        yield profile.times.guards, "goes to guards: compile more work at once, or use a larger batch"


def _native(report: Report) -> Iterator[tuple[float, str]]:
    profile = report.profile
    steps = [cost for cost in profile.costs if cost.part is Part.NATIVE and cost.location]
    if steps:
        location, times = max(profile.lines.items(), key=lambda item: item[1].native)
        label = next(cost.label for cost in steps if cost.location == location)
        yield times.native, f"{place(location)} is the dearest line in native code (`{label}`)"
    sublayers = [(times.total, name) for name, times in profile.layers.items() if "." in name]
    for seconds, name in [each for each in sublayers if profile.share(each[0]) <= _NEARLY_ALL][:1]:
        yield seconds, f"is spent in {name}"


def dear_calls(profile: Profile) -> list[Cost]:
    """The Paddle calls that take enough time to be listed."""
    return [cost for cost in profile.left_to_paddle if profile.share(cost.seconds) >= _LEAST_LISTED]


def warm_up(report: Report) -> str:
    return f"warm-up: {duration(report.recording_seconds)} recording, {duration(report.compiling_seconds)} compiling"

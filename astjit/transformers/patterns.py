"""Restating the patterns of a `match` as calls, so that the recorder sees each thing that they ask of the subject."""

from typing import Any

import gast

from astjit.transformers.syntax import constant, hook, place, template, view


def restate_patterns(node: gast.Match) -> None:
    """Give the patterns to the subject, which answers each case's number with the values of its names, sorted."""
    matchers = []
    for number, case in enumerate(node.cases):
        at = case.pattern
        matchers.append(_matcher(at))
        names = {getattr(part, field, None) for part in gast.walk(at) for field in ("name", "rest")}
        targets = [place(gast.MatchAs(None, name), at) for name in sorted(filter(None, names))]
        case.pattern = place(
            gast.MatchMapping([constant(number, at)], [place(gast.MatchSequence(targets), at)], None), at
        )
    node.subject = hook("subject", node.subject, *matchers, at=node.subject)


def _matcher(pattern: gast.AST) -> gast.AST:
    def built(kind: str, *arguments: Any) -> gast.Call:
        return hook(kind, *arguments, at=pattern)

    match pattern:
        case gast.MatchValue(value=value):
            return built("equal_to", _lazily(value))
        case gast.MatchSingleton(value=value):
            return built("same_as", value)
        case gast.MatchOr(patterns=parts):
            return built("one_of", *map(_matcher, parts))
        case gast.MatchSequence(patterns=parts):
            star = next((index for index, part in enumerate(parts) if isinstance(part, gast.MatchStar)), None)
            return built("sequence_of", tuple(map(_matcher, parts)), star)
        case gast.MatchMapping(keys=keys, patterns=parts, rest=rest):
            return built("mapping_of", tuple(map(_lazily, keys)), tuple(map(_matcher, parts)), rest)
        case gast.MatchClass(cls=cls, patterns=parts, kwd_attrs=labels, kwd_patterns=labelled):
            return built("instance_of", _lazily(cls), tuple(map(_matcher, [*parts, *labelled])), *labels)
        case gast.MatchAs(pattern=inner, name=name) if inner:
            return built("named", name, _matcher(inner))
    return built("named", pattern.name) if pattern.name else constant(..., pattern)


def _lazily(value: gast.AST) -> gast.AST:
    """`Mode.FAST` as `lambda: rt(Mode).FAST`, since Python looks it up only if matching gets that far."""
    for part in list(gast.walk(value)):
        if isinstance(part, gast.Attribute):
            part.value = view(part.value, at=part)
    return template("lambda: value", value, value=value)[0].value

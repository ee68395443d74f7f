"""The manual's snippets and commands run, and its links lead somewhere."""

import importlib.util
import re
import shlex
from pathlib import Path

import pytest
from agreement import assert_same, load, ran_natively, variants
from command_line import astjit

from astjit.runtime.api import compiled_of

ROOT = Path(__file__).parents[2]
README, CONTRIBUTING = ROOT / "README.md", ROOT / "CONTRIBUTING.md"
GUIDE = sorted(ROOT.glob("docs/guide/*.md"))
REFERENCE = sorted(ROOT.glob("docs/*.md"))
INTERNALS = sorted(ROOT.glob("docs/internals/*.md"))
PAGES = [README, CONTRIBUTING, ROOT / "CHANGELOG.md", *GUIDE, *REFERENCE, *INTERNALS]
# The snippets of these pages have tests of their own.
RUN_ELSEWHERE = {"cli.md", "limits.md", "rules.md"}
FILE_NAME = re.compile(r"# (\w+\.py)\n")  # a snippet that begins so is that file


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def commands(page):
    """The words of each shell command, and of each that a YAML file runs."""
    in_yaml = re.findall(r"(?:run|entry): (.*)", "".join(blocks(page, "yaml")))
    return [shlex.split(line, comments=True) for line in [*"".join(blocks(page, "sh")).splitlines(), *in_yaml]]


def run_snippets(page):
    """Write the page's files, and run its other snippets as one program. Give that program's globals."""
    program = ""
    for snippet in blocks(page, "python"):
        if named := FILE_NAME.match(snippet):
            Path(named[1]).write_text(snippet, "utf-8")
        elif "onnx" not in snippet or importlib.util.find_spec("paddle2onnx"):
            program += snippet
    return load(program)


def try_command(words):
    """Run one of astjit's commands. The others install, download or take long, so only what they name must exist."""
    match words:
        case ["astjit", "check", "--strict"]:  # pre-commit adds the files
            try_command([*words, *map(str, Path().glob("*.py"))])
        case ["astjit", *arguments]:
            done = astjit(*arguments)
            assert done.exit_code == 0, done.output
            assert "--compile" not in arguments or "1 compiled; 0 statements ran as Python" in done.output
        case ["make", goal]:
            assert f"\n{goal}:" in (ROOT / "Makefile").read_text("utf-8")
        case ["python", script, *_]:
            assert (ROOT / script).is_file()


@pytest.mark.parametrize(
    "page",
    [p for p in (README, *GUIDE, *REFERENCE) if p.name not in RUN_ELSEWHERE and (blocks(p, "python") or commands(p))],
    ids=name_of,
)
@pytest.mark.usefixtures("threads")
def test_a_page_works_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == README:  # whose commands are run in a clone
        Path("examples").symlink_to(ROOT / "examples")
    names = run_snippets(page)
    if page in GUIDE:
        assert [name for name, thing in names.items() if compiled_of(thing) and not ran_natively(thing)] == []
    monkeypatch.setenv("ASTJIT_CACHE_DIR", str(tmp_path / "cache"))  # a page clears it
    for words in commands(page):
        try_command(words)


def test_each_rewrite_of_a_limit_compiles():
    prelude, *pairs = blocks(ROOT / "docs" / "limits.md", "python")
    for index, snippet in enumerate(pairs):
        module = load(prelude + snippet)
        function = next(thing for thing in module.values() if compiled_of(thing))
        arguments = (module["x"], 1)[: function.__wrapped__.__code__.co_argcount]
        results = [function(*arguments) for _ in range(3)]
        if "rand" not in snippet:
            assert_same(function.__wrapped__(*arguments), results[-1])
        assert index % 2 == 0 or variants(function)[0].executable


def leads_somewhere(page, path, anchor):
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"(?m)^#+ (.*)", prose(target))
    return anchor in (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)


def test_links_lead_somewhere():
    pages = [*PAGES, *ROOT.glob("transformers/*.md"), *ROOT.glob("benchmarks/*.md")]
    link = re.compile(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)")
    links = [(page, *found) for page in pages for found in link.findall(prose(page))]
    assert [(name_of(page), *rest) for page, *rest in links if not leads_somewhere(page, *rest)] == []


@pytest.mark.parametrize(("index", "pages"), [(README, GUIDE + REFERENCE), (CONTRIBUTING, INTERNALS)])
def test_every_page_is_listed(index, pages):
    assert [name for name in map(name_of, pages) if name not in prose(index)] == []


def test_modules_that_are_named_exist():
    folders = "astjit", "tests", "benchmarks", "examples"
    modules = "".join(f"{path.as_posix()}\n" for folder in folders for path in (ROOT / folder).rglob("*.py"))
    named = [(page, path) for page in PAGES for path in re.findall(r"`((?:\w+/)+\w+\.py)`", prose(page))]
    assert [(name_of(page), path) for page, path in named if f"/{path}\n" not in modules] == []

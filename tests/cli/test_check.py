import json
import runpy
import subprocess
import sys
from pathlib import Path

import paddle
import pytest
from command_line import astjit, codes, findings, write

from astjit.diagnostics.rules import PRELUDE

NOISY = '@astjit.compile\ndef step(x):\n\tlabel = "步"; print(label)\n\treturn x + np.random.rand(3)\n'
NOISY_CODES = ["AJ203", "AJ202", "AJ204"]

MARKED = """
from paddle.jit import to_static
DEBUG = False
NOUGHT = np.array(0.0)
TABLE = np.ones(3)

def jitter(x):
    return x + np.random.rand(3)  # AJ401! AJ402!

@to_static(full_graph=True)
def legacy(x, mask: np.ndarray, scale=1.0):
    x = x * np.float32(2) + np.sqrt(x.shape[0]) * mask + paddle.to_tensor(scale * TABLE)
    x = x + NOUGHT * TABLE[0]
    x = TABLE * x  # AJ202
    np.random.seed(0)  # AJ203
    return jitter(x) > TABLE  # AJ401!

@paddle.jit.to_static
def lenient(x):
    return x + TABLE  # AJ202

@astjit.compile(full_graph=True)
def whole(x):
    if DEBUG:
        print(x)
    prior = TABLE if x.sum() > 0 else x
    x = x * prior  # AJ210
    return x.tolist()  # AJ205!

@astjit.compile
def reflective(x):
    return locals()  # AJ102!

class Block(paddle.nn.Layer):
    def forward(self, x, start):
        names = [str(i - start) for i in range(start, 4)]
        print(names)  # AJ203!
        return x

class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = paddle.nn.Sequential(paddle.nn.Linear(3, 3), Block())
        self.prior = np.random.rand(3)

    def forward(self, x):
        return self.body(x) * self.prior  # AJ202!

    def describe(self):
        print(self.prior)

def main():
    return astjit.compile(Net(), full_graph=True)
"""


def test_findings_and_their_severity():
    lines = enumerate((PRELUDE + MARKED).splitlines(), 1)
    expected = {(number, mark) for number, line in lines for mark in line.partition("# ")[2].split()}
    found = findings(write("model.py", MARKED))
    assert {(one["line"], one["code"] + "!" * (one["severity"] == "error")) for one in found} == expected
    assert list(found[0]) == ["code", "severity", "path", "line", "column", "message", "help"]


def test_exit_status():
    write("clean.py", "@astjit.compile\ndef step(x): return x + 1")
    write("noisy.py", NOISY)
    write("broken.py", MARKED)
    runs = [["clean.py", "--strict"], ["noisy.py"], ["noisy.py", "--strict"], ["broken.py"], ["missing.py"], []]
    assert [astjit("check", *run).exit_code for run in runs] == [0, 0, 1, 1, 2, 2]


def test_neither_paddle_nor_the_file_is_imported():
    write("model.py", NOISY + "raise SystemExit(7)")
    for command in ("check", "dump"):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "astjit", command, "model.py"], capture_output=True
        )
        assert done.returncode == 0 and b"AJ202" in done.stdout
        assert b" paddle" not in done.stderr


def test_text_points_at_the_call_past_tabs_and_wide_characters():
    assert astjit("check", write("model.py", NOISY)).stdout.splitlines()[1:4] == [
        " --> model.py:7:15 in step",
        '7 |     label = "步"; print(label)',
        "  |                   ^^^^^^^^^^^^",
    ]


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "gbk": lambda text: text.replace("# first", "# coding: gbk").encode("gbk"),
    "no final newline": lambda text: text.rstrip().encode(),
    "form feed": lambda text: text.replace("# first", "\f# \u2028").encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them(way):
    text, saved = "# first\n" + PRELUDE + NOISY, Path("模型 v2.py")
    Path("plain.py").write_bytes(text.encode())
    saved.write_bytes(SAVED[way](text))
    assert [one | {"path": "plain.py"} for one in findings(saved)] == findings("plain.py") != []
    assert astjit("dump", saved).stdout.endswith(astjit("dump", "plain.py").stdout.removeprefix("# first\n"))
    compile(astjit("dump", saved, "--types").stdout_bytes, "", "exec")


BAD = {
    "syntax": (b"def f(:\n", "AJ002"),
    "stray break": (b"break\n", "AJ002"),
    "binary": (b"\x7fELF\0\0", "AJ001"),
    "undeclared gbk": ("\n\n# 步\n".encode("gbk"), "AJ001"),
    "unknown coding": (b"# coding: nonsense\n", "AJ001"),
    "brackets": (b"x = " + b"(" * 300 + b")" * 300, "AJ302"),
    "long sum": (b"x = " + b"1 + " * 50_000 + b"1", "AJ302"),
    "long negation": (b"x = " + b"-" * 50_000 + b"1", "AJ302"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named_and_the_others_are_checked(kind):
    Path("bad.py").write_bytes(BAD[kind][0])
    write("good.py", "import bad\n" + NOISY + "bad.thing")
    assert codes(".") == [BAD[kind][1], *NOISY_CODES]
    assert astjit("check", ".").exit_code == 2
    dumped = astjit("dump", "bad.py")
    assert dumped.exit_code == 2 and dumped.stderr.count("\n") == 1 and "bad.py" in dumped.stderr


def test_a_function_past_the_depth_limit_is_an_error_in_a_readable_file():
    write("deep.py", "@astjit.compile\ndef step(x): return x" + " + x" * 900)
    assert codes("deep.py") == ["AJ302"] and astjit("check", "deep.py").exit_code == 1
    compile(astjit("dump", "deep.py").stdout, "", "exec")


def test_paths_and_source_stay_text():
    name = write("a,b:%\n::error::\x1b[31m.py", NOISY.replace("步", "\x1b[2J"))
    assert "\x1b" not in astjit("check", name).stdout + astjit("dump", name, "--types").stdout
    commands = astjit("check", name, "--format", "github").stdout.splitlines()
    assert len(commands) == 3 and all(line.startswith("::warning file=a%2Cb%3A%25%0A%3A%3Aerror") for line in commands)


def test_sarif():
    log = json.loads(astjit("check", write("my model.py", NOISY), "--format", "sarif").stdout)
    (run,) = log["runs"]
    assert log["version"] == "2.1.0" and [result["ruleId"] for result in run["results"]] == NOISY_CODES
    assert {rule["id"] for rule in run["tool"]["driver"]["rules"]} >= {*NOISY_CODES}
    assert run["results"][0]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20model.py"},
        "region": {"startLine": 7, "startColumn": 15, "endColumn": 27},
    }


@pytest.mark.parametrize(
    ("old", "new", "left"),
    [
        ("rand(3)", "rand(3)  # astjit: ignore", ["AJ203"]),
        ("rand(3)", "rand(\n3)  # why  # astjit: ignore[AJ204, AJ203]", ["AJ203", "AJ202"]),
        ("@astjit", "# astjit: ignore-file[AJ202]\n@astjit", ["AJ203", "AJ204"]),
        ("步", "# astjit: ignore", NOISY_CODES),
    ],
)
def test_ignore_comments(old, new, left):
    assert codes(write("model.py", NOISY.replace(old, new))) == left


def test_settings():
    for name in ("src/model.py", "src/old.py", "src/vendor/model.py"):
        write(name, NOISY)
    table = 'strict = true\nexclude = ["vendor"]\nignore = ["AJ204"]\nper-file-ignores = {"src/old.py" = ["AJ203"]}'
    Path("pyproject.toml").write_text(f"[tool.astjit]\n{table}")
    assert codes("src") == ["AJ203", "AJ202", "AJ202"] and astjit("check", "src").exit_code == 1
    assert codes("src", "--ignore", "aj202,AJ203") == []


@pytest.mark.parametrize("table", ["strikt = true", "strict = 1", 'ignore = ["AJ999"]', 'exclude = "x"', "= ="])
def test_bad_settings(table):
    Path("pyproject.toml").write_text(f"[tool.astjit]\n{table}")
    done = astjit("check", ".")
    assert done.exit_code == 2 and done.stderr.startswith("astjit: pyproject.toml")


def test_a_baseline_survives_moved_lines_but_not_new_findings():
    write("model.py", NOISY), write("other.py", NOISY)
    options = "--strict", "--baseline", "accepted.json"
    assert astjit("check", ".", *options).exit_code == 2
    assert astjit("check", ".", *options, "--write-baseline").exit_code == 0
    assert astjit("check", "model.py", *options, "--write-baseline").exit_code == 0
    write("model.py", "\n\n" + NOISY.replace("\t", "    "))
    assert codes(".", *options) == []
    write("model.py", NOISY.replace("\treturn", '\tlabel = "步"; print(label)\n\treturn'))
    assert codes(".", *options) == ["AJ203"]


def test_a_baseline_of_release_0_1_is_still_accepted():
    write("model.py", NOISY)
    assert codes(".", "--strict") != []
    Path("accepted.json").write_bytes(Path(__file__).with_name("baseline-1.json").read_bytes())
    assert codes(".", "--strict", "--baseline", "accepted.json") == []


def test_a_failed_write_keeps_the_old_baseline(monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    command = "check", write("model.py", NOISY), "--baseline", "accepted.json", "--write-baseline"
    Path("accepted.json").write_text(old := '{"version": 1, "findings": []}')
    monkeypatch.setattr("os.fsync", full_disk)
    assert astjit(*command).exit_code == 2
    assert Path("accepted.json").read_text() == old and len(list(Path().iterdir())) == 2


@pytest.mark.parametrize("text", ['{"version": 2}', "[]", "{", '{"version": 1, "findings": [{}]}'])
def test_a_foreign_baseline_is_refused(text):
    Path("accepted.json").write_text(text)
    assert astjit("check", write("model.py", NOISY), "--baseline", "accepted.json").exit_code == 2


def test_a_pattern_for_hidden_names_does_not_match_the_root():
    Path("pyproject.toml").write_text('[tool.astjit]\nexclude = [".*"]\n')
    source = "@astjit.compile\ndef f(x):\n    print(x)\n"
    assert codes(write("src/model.py", source)) == ["AJ203"]
    assert codes(write("src/.cache/model.py", source)) == []


def test_a_missing_file_is_not_told_to_change_its_encoding():
    assert [finding["help"] for finding in findings("missing.py")] == ["check the path and its permissions"]


def test_an_import_is_no_error_where_a_run_accepts_it():
    source = "@astjit.compile(full_graph=True)\ndef f(x):\n    from paddle import tanh\n    return tanh(x)\n"
    assert codes(write("model.py", source)) == []
    assert runpy.run_path(str(Path("model.py").absolute()))["f"](paddle.zeros([1])).item() == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk"])
@pytest.mark.parametrize("statement", ["break", "nonlocal s", "return", "$", "'open", ")"])
def test_the_column_of_a_syntax_error_counts_characters(statement, encoding):
    declaration = "# coding: gbk" if encoding == "gbk" else ""
    Path("bad.py").write_text(f'{declaration}\ns = "名字名字"; {statement}\n', encoding)
    assert [(one["code"], one["line"], one["column"]) for one in findings("bad.py")] == [("AJ002", 2, 13)]


def test_sarif_messages_hold_no_placeholder_and_no_link():
    write("bad.py", "x = {"), write("[a](b){0}.txt", "")
    log = json.loads(astjit("check", "[a](b){0}.txt", "bad.py", "--format", "sarif").stdout)
    refusal, error = (result["message"]["text"] for result in log["runs"][0]["results"])
    assert refusal.startswith(r"\[a\](b){{0}}.txt is neither") and error.startswith("'{{' was never closed")


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("(x):", "(x):  # astjit: ignore", "nothing is found here"),
        ("rand(3)", "rand(3)  # astjit: ignore[AJ204, AJ210]", "no AJ210 is found here"),
        ("@astjit", "# astjit: ignore-file[AJ205]\n@astjit", "no AJ205 is found in this file"),
        ("rand(3)", "rand(3)  # astjit: ignore[AJ204]", None),
    ],
)
def test_an_unused_comment_draws_a_note_and_fails_nothing(old, new, note):
    command = "check", write("model.py", NOISY.replace(old, new)), "--strict", "--ignore", ",".join(NOISY_CODES)
    done, as_json = astjit(*command), astjit(*command, "--format", "json")
    assert done.exit_code == as_json.exit_code == 0 and as_json.stdout == "[]\n"
    for output in (done.stdout, as_json.stderr, astjit(*command, "--format", "github").stdout):
        assert f"unused ignore comment: {note}" in output if note else "AJ003" not in output
    assert "AJ003" not in astjit(*command, "--ignore", "AJ003").stdout + astjit("check", "model.py:step").stdout


def test_a_stale_entry_draws_a_note_only_where_its_file_is_checked():
    def stale(*arguments):
        done = astjit("check", *arguments, "--strict", "--baseline", "accepted.json")
        assert done.exit_code == 0
        return [line.rpartition(" ")[2] for line in done.stdout.splitlines() if line.startswith("AJ004")]

    for name in ("model.py", "other.py", "gone.py"):
        write(name, NOISY)
    assert stale(".", "--write-baseline") == stale(".", "--ignore", "AJ203") == []
    write("model.py", NOISY.replace("print", "len"))
    Path("gone.py").unlink()
    assert stale("other.py") == stale("model.py:step") == []
    assert stale("model.py") == ["model.py"] and stale(".") == [*["gone.py"] * 3, "model.py"]
    assert stale(".", "--write-baseline") == stale(".") == []

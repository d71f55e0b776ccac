"""The rewrite that propagates pipeline failures must not change what a correct script does.

Each script runs as written and as rewritten, and the results are compared. MARKOV_TEST_FUZZ multiplies the number of
generated scripts.
"""

import os
import random
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from markov import ShellCommand
from support.harness import require_or_skip

FUZZ_MULTIPLIER = int(os.environ.get("MARKOV_TEST_FUZZ", "1"))
POSIX_SCRIPTS = [
    "yes | head -1",
    "yes | cat | sh -c 'read line; echo $line'",
    "if seq 999999 | grep -q 1; then echo found; else echo absent; fi",
    "while :; do echo y; done | head -2",
    "! echo a | grep b; echo $?",
    "echo a | grep b || true",
    "set +e; (exit 3); echo $? | cat",
    "set +e; (exit 3); echo a | sed s/a/$?/",
    "set +e; show() { echo $?; }; (exit 3); show | cat",
    "set +e; (exit 2) | { sleep 0.05; exit 3; }; echo $?",
    'false || echo "code $?" | cat',
    'IFS=0; set +e; true | (exit 10); echo "$?"',
    "cat <<END | tr a b\na | a\nEND",
    "cat <<'END' |\na $(a | a)\nEND\ntr a b",
    "cat <<A | cat - /dev/fd/3 3<<-B | sort\nb\nA\n\ta\n\tB",
    "cat <<END\n$(yes | head -1) `yes | head -1`\nEND",
    'x=$(cat <<END | tr a b\na\nEND\n); echo "$x"',
    'x=$(cat <<END | tr a b | sort\na\nEND\necho c | cat); echo "$x"',
    "case a in a|b) yes | head -1;; (c|d) :;; esac | cat",
    "echo a | case a in b) ;; *) cat | cat\nesac",
    "f() { yes | head -$1; }; f 2 | cat",
    "f() ( echo a | cat ); f",
    "f()\n{\n echo a |\n # a comment | with a pipe\n cat\n}\nf",
    "f() { echo a | { cat; return 0; }; echo b; }; f",
    "set -- a b; for x do echo $x | cat; done | cat",
    "for done in a; do echo $done; done | cat",
    "echo wait for this then that | cat",
    "for x in 1; do echo waiting for job done | cat; yes | head -1; done",
    "echo cases do not matter | cat; echo function f { | cat",
    "echo 'a | b' \"c | d\" e\\|f $((1 | 2)) ${none:-g|h} | cat",
    "x=`yes | sed -n 's/\\(y\\)/\\1/p' | head -1`; echo $x",
    "echo a >| file | cat; cat file",
    "exec 9> nine 8> eight; echo a | cat >&9; echo b >&8 | cat; cat nine eight",
    "exec 9> lock; true | ls /dev/fd/9",
    "exec 3>&1; { echo a >&3; echo b; } | sed s/b/c/",
    "true | sh -c 'echo $$ > pid' & pid=$!; until [ -s pid ]; do sleep 0.01; done; [ $pid = $(cat pid) ]",
    "sleep 60 >&- 2>&- & echo $! | grep -c .; jobs | wc -l; kill $!",
    "yes | head -1 & wait $!",
    "trap 'echo exit' EXIT; yes | head -1; echo a | cat",
    "{ trap 'echo inner' EXIT; echo a; } | cat",
    "x=1; echo a | x=2; x=3 | cat; echo $x",
    "set -u; exec echo a | cat; echo b",
    "echo a \\\n | cat \\\n | cat",
    "PATH=.:$PATH; echo a | time cat | cat",
]
DASH_SCRIPTS = ["PATH=.:$PATH; time echo a | cat"]
BASH_SCRIPTS = [
    "shopt -s extglob\ntouch a b c; echo @(a|b) | cat; echo !(a|b|time) +(a|@(b|c))",
    "words=(if done 'a|b' $(yes | head -1)); echo ${words[@]} | cat; yes | head -1",
    "[[ ab =~ ^(a|b)+$ ]] && echo a | cat; [[ a || b ]] | cat",
    "for ((i = 0; i < (1 | 2); i++)) do echo $i; done | cat",
    "diff <(yes | head -1) <(echo y) | cat; while read -r x; do echo $x; done < <(yes | head -1)",
    "set +e; (exit 3) | cat; echo ${PIPESTATUS[@]}",
    "set +e; (exit 3) | head -1; echo ${PIPESTATUS[@]}",
    "set +e; (exit 3) | (exit 4); echo ${PIPESTATUS[@]} | cat",
    "trap 'echo error >&2' ERR; yes | head -1",
    "set -E; trap 'echo error >&2' ERR; yes | head -1",
    "set +e; trap 'echo error' ERR; f() { false; true; }; f; (false; true)",
    "trap 'echo exit' EXIT; trap -p EXIT | cat",
    "shopt -s lastpipe; echo a | read -r x; echo $x",
    "function f { yes | head -1; }; function g() { f |& cat; }; export -f f g; bash -c g",
    "f() { cat <<END | tr a b\na\nEND\necho c; }; export -f f; bash -c f",
    "TIMEFORMAT=timed; time yes | head -1; { time -p yes | head -1; } 2> /dev/null",
    "case a in a) echo a | cat;& b) echo b | cat;;& *) echo c | cat;; esac",
    "coproc cat; echo a >&${COPROC[1]}; read -r x <&${COPROC[0]}; echo $x | cat",
    "echo a | cat &> file; cat <<< b | cat - file; echo $LINENO | cat",
]
WRITERS = ["echo a", "printf '%s\\n' b 'c | d'", "seq 3", "echo for x do done", "echo $?", 'echo "$1"', "(echo e)"]
FILTERS = ["cat", "sort", "tr a-c x-z", "sed 's|a|b|'", "{ cat; }", "while read -r x; do echo $x; done", "cat 2>&1"]
COMPOUNDS = [
    "{{ {}; }}",
    "( {} )",
    "if true; then {}; fi",
    "if false; then :; elif {}; then :; fi",
    "for x in 1 2; do {}; done",
    "until {}; do :; done",
    "case a in b|a) {};; esac",
    "case a in\n(a) {}\nesac",
    'echo "$( {} )"',
    "{{ f() {{ {}; }}; f g; }}",
    "{{ cat <<END\n$( echo h | cat )\nEND\n{}; }}",
]


def generate_pipeline(rng, depth):
    if depth and rng.random() < 0.8:
        commands = [generate_pipeline(rng, depth - 1) for _ in range(rng.randint(1, 2))]
        writer = rng.choice(COMPOUNDS).format(rng.choice(["; ", "\n", " && ", " # a | b\n"]).join(commands))
    else:
        writer = rng.choice(WRITERS)
    filters = rng.choices(FILTERS, k=rng.randint(0, 2))
    return writer + "".join(rng.choice([" | ", "|", " |\n", " \\\n| "]) + command for command in filters)


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs a script beside a `time` program, and returns its exit code, stdout and stderr."""

    def run_in_shell(shell, script, errexit):
        require_or_skip(shutil.which(shell), f"{shell} is not installed")
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        directory.mkdir()
        (directory / "time").symlink_to(shutil.which("env"))
        context = SimpleNamespace(params={"errexit": errexit}, program=SimpleNamespace(meta={}))
        command = ShellCommand(context, script, (), [shell])
        argv = [shell, "-c", command.prelude + command.body]
        result = subprocess.run(argv, cwd=directory, input="", capture_output=True, text=True, timeout=60)
        return result.returncode, result.stdout, result.stderr

    return run_in_shell


@pytest.mark.parametrize(
    ("shell", "script"),
    [("bash", script) for script in POSIX_SCRIPTS + BASH_SCRIPTS]
    + [("dash", script) for script in POSIX_SCRIPTS + DASH_SCRIPTS],
)
def test_rewrite_preserves_behaviour(run_script, shell, script):
    expected = run_script(shell, script, errexit=False)
    assert expected[0] == 0
    assert run_script(shell, script, errexit=True) == expected


@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.parametrize(
    "script",
    [
        "(exit 3) | cat",
        "echo a | { cat; exit 3; } | cat",
        "true | (exit 3)",
        "{ (exit 3); touch ran; } | cat",
        "f() { (exit 3); touch ran; }; f | cat",
        "x=$( (exit 3) | cat)",
        "x=`(exit 3) | cat`",
        "x=$( (exit 3); touch ran)",
        "yes | head -1; (exit 3) | cat",
        "exec 9> nine 8> eight; (exit 3) | cat",
        "echo for x do; (exit 3) | while read -r x; do :; done",
    ],
)
def test_failing_member_ends_script(run_script, tmp_path, shell, script):
    assert run_script(shell, f"{script}\ntouch ran", errexit=True)[0] == 3
    assert not list(tmp_path.glob("*/ran"))


@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.parametrize("seed", range(30 * FUZZ_MULTIPLIER))
def test_generated_script_preserves_behaviour_and_enables_pipefail(run_script, shell, seed):
    script = generate_pipeline(random.Random(seed), 3) + "\nyes | head -1"
    expected = run_script(shell, script, errexit=False)
    assert expected[0] == 0, script
    assert run_script(shell, f"{script}\n(exit 3) | cat\necho unreachable", errexit=True) == (3, *expected[1:]), script

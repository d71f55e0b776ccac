"""A value that is interpolated into a shell script reaches the program unchanged, and is never executed.

MARKOV_TEST_FUZZ multiplies the number of generated cases.
"""

import contextlib
import os
import random
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from markov import PARAM, Compiler, Scope, TemplateError, render_shell_script
from support.builders import make_shell_step, make_workflow_file
from support.harness import require_or_skip

FUZZ_MULTIPLIER = int(os.environ.get("MARKOV_TEST_FUZZ", "1"))
SPECIAL_TEXT = 'O\'Brien "x" $(touch ran); `touch ran` * \\'
SUBSCRIPT_INJECTION = "a[$(touch ran)]"
PRINT_FUNCTION = "p() { printf '%s\\0' \"$@\"; }\n"  # prints each argument, terminated by NUL
COMPILER = Compiler(set())

# In each template, the function `p` receives exactly `<v>`.
POSIX_TEMPLATES = [
    "p '<{{ v }}>'",
    'p "<{{ v }}>"',
    "p '<'{{ v | quote }}'>'",
    "p '<'{{ v | quote if true else '' }}'>'",
    "p {{ '\\<' | safe ~ v | quote }}'>'",
    'X={{ v }}; p "<$X>"',
    'X=\\<{{ v }}\\> Y={{ v }}; p "$X"',
    'export Y=1 X={{ v }}; p "<$X>"',
    "export {{ 'X' }}={{ v }}; p \"<$X>\"",
    "A_{{ 'B' }}={{ v }}; p \"<$A_B>\"",
    "{{ '' }} X={{ v }}; p \"<$X>\"",
    'f() { local X={{ v }}; p "<$X>"; }; f',
    'if true; then X={{ v }}; fi; p "<$X>"',
    'for i in 1; do 2>&1 X={{ v }}; done; p "<$X>"',
    "p \"$(printf %s '<{{ v }}>')\"",
    'p "$(printf %s "$(printf %s "<{{ v }}>")")"',
    'p "$( (X={{ v }}; printf %s "<$X>") )"',
    "p \"`printf %s '<{{ v }}>'`\"",
    'X=`printf %s "<{{ v }}>"`; p "$X"',
    'p "`printf %s \\"<{{ v }}>\\"`"',
    'X=`printf %s "\\`printf %s "<{{ v }}>"\\`"`; p "$X"',
    "X=`cat <<'END'\n<{{ v }}>\nEND\n`; p \"$X\"",
    "X=`case a in a) printf %s '<{{ v }}>';; esac`; p \"$X\"",
    "X=`echo # it's`; p '<{{ v }}>'",
    'p "<${no:-{{ v }}}>"',
    'p "<${no:-"{{ v }}"}>"',
    "X=${no:-'<{{ v }}>'}; p \"$X\"",
    'p "<${no:-${none:-{{ v }}}}>"',
    "X='{{ v }}<{{ v }}>'; p \"${X#{{ v }}}\"",
    'X=\\<; p "$X{{ v }}>"',
    "# it's {{ v }} \"\np '<{{ v }}>' # don't",
    "X=a#'b'$#${#X}; p '<{{ v }}>'",
    ": \\' \\\" \"'\" '\"' '\\'; p \\\n '<{{ v }}>'",
    "case {{ v }} in {{ v }}) p '<{{ v }}>';; esac",
    'case {{ v }}x in\n {{ v }}) ;;\n a | {{ v }}x) X={{ v }};;\nesac; p "<$X>"',
    "p \"$(case a in b) ;; a) printf %s '<{{ v }}>';; esac)\"",
    ': "$(case a in (a) :;; esac)" "$(case a in esac)" "$(echo case)"; p \'<{{ v }}>\'',
    ": $((1 << 2)) $(( (1) + $(printf %s '{{ v }}' | wc -c) )); p '<{{ v }}>'",
    'p "$(cat <<END\n<{{ v }}>\nEND\n)"',
    "cat <<END\n<{{ v }}>\nEND\np",
    "cat <<-END\n\t<{{ v }}>\n\tEND\np",
    "cat <<'END'\n<{{ v }}>\nEND\np",
    'cat << "E N" # it\'s\n<{{ v }}>\nE N\np',
    ": <<A; cat <<\\B\nit's {{ v }}\nA\n<{{ v }}>\nB\np",
    ": <<END\nit's \"\nEND\np '<{{ v }}>'",
    "cat <<END\n$(printf %s '<{{ v }}>')\nEND\np",
    "cat <<END\n<${no:-{{ v }}}>\nEND\np",
    "eval \"p '<'{{ v | quote }}'>'\"",
    "eval 'p \\<{{ v | quote }}\\>'",
    "set -euf; IFS=a; p '<{{ v }}>'",
]
BASH_TEMPLATES = [
    "p $'\\x3c{{ v }}\\x3e'",
    ": $'it\\'s'; p '<{{ v }}>'",
    'function f { X={{ v }}; }; f; p "<$X>"',
    'declare -r X={{ v }}; p "<$X>"',
    'X=\\<; X+={{ v }}; p "$X>"',
    'A[1]={{ v }}; p "<${A[1]}>"',
    'A=(a {{ v | quote }}); p "<${A[1]}>"',
    'A=([2]={{ v }}); p "<${A[2]}>"',
    "[[ {{ v }} == {{ v }} && ! {{ v }}x =~ ^{{ v }}$ ]] && p '<{{ v }}>'",
    "cat <<< \\<{{ v }}\\>; p",
    "cat <(p '<{{ v }}>')",
    "((1 << 2)); p '<{{ v }}>'",
    'X=-; p "<${X/-/{{ v }}}>"',
    "f() { p '<{{ v }}>'; }; export -f f p; bash -c f",
]
FRAGMENTS = [*"'\"\\$`(){}[]<>|&;#*?~!=%-\n\t a1é\x01\x7f\x81", "$(touch ran)", "`touch ran`", "${X}", "\\\n", "\r\n"]
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.lists(st.sampled_from(FRAGMENTS)).map(
    "".join
)


def render_script(template, **names):
    return render_shell_script(COMPILER.compile_text(template, PARAM, "traced")(Scope(names)))


@pytest.fixture(scope="module", params=["bash", "dash"])
def shell(request, tmp_path_factory):
    """Return a function that executes a template in the shell, and returns the arguments that `p` received."""
    require_or_skip(shutil.which(request.param), f"{request.param} is not installed")
    directory = tmp_path_factory.mktemp("shell")
    (directory / "for-globs").touch()

    def run_template(template, **names):
        text = render_script(PRINT_FUNCTION + template, **names).encode()
        result = subprocess.run([request.param], input=text, cwd=directory, capture_output=True)
        with contextlib.suppress(FileNotFoundError):
            (directory / "ran").unlink()
            pytest.fail(f"a value was executed in {text}")
        assert result.stderr == b"", text
        return [word.removesuffix("\n") for word in result.stdout.decode().split("\0")[:-1]]

    run_template.contexts = POSIX_TEMPLATES + BASH_TEMPLATES if request.param == "bash" else POSIX_TEMPLATES
    return run_template


@pytest.mark.parametrize("template", POSIX_TEMPLATES + BASH_TEMPLATES)
def test_special_characters_are_preserved_in_each_context(shell, template):
    for value in (SPECIAL_TEXT, "a  touch ran", "", "plain", "-n", "!", "esac", "a\n\nb\n", "&\\1"):
        assert template not in shell.contexts or shell(template, v=value) == [f"<{value}>"]


@settings(max_examples=20 * FUZZ_MULTIPLIER)
@given(value=TEXT)
def test_generated_text_is_preserved_in_all_contexts(shell, value):
    is_rejected = re.search("\x01[\x01\x7f]", value)  # in a quoted here-document, where bash may change it
    contexts = [text for text in shell.contexts if not (is_rejected and re.search(r"""<< ?['"\\]""", text))]
    results = shell("\n".join(f"(\n{text}\n)" for text in contexts), v=value)
    assert list(zip(contexts, results)) == [(text, f"<{value}>") for text in contexts]
    assert len(results) == len(contexts)


@settings(max_examples=30 * FUZZ_MULTIPLIER)
@given(value=TEXT)
def test_unquoted_value_is_split_like_shell_variable(shell, value):
    expected = shell('v=$(printf %s "{{ v }}"); set -f; p . a${v}b $v .', v=value)
    assert shell("p . a{{ v }}b {{ v }} .", v=value) == expected


def test_trailing_newline_does_not_split_path(shell):
    assert shell("p /data/{{ v }}/tmp", v="build-7\n") == ["/data/build-7/tmp"]


@pytest.mark.parametrize(
    ("template", "value", "expected_words"),
    [
        ("p {{ v }}", "* $HOME  ~", ["*", "$HOME", "~"]),
        ("p {{ v }}", ["a b", "", "*", 1, [2]], ["a b", "", "*", "1", "[2]"]),
        ("p . {{ v }} .", [], [".", "."]),
        ("p {{ v | quote }}", ["a b", "c"], ["a b", "c"]),
        ("p {{ v | quote }}", None, [""]),
        ('p "{{ v }}"', ["a b"], ['["a b"]']),
        ("for x in {{ v }}; do p $x; done", ["do", "done"], ["do", "done"]),
        ("p --name={{ v }} X={{ v | quote }}", "a b", ["--name=a", "b", "X=a b"]),
        ("p {{ v }}#a {{ v }}~", "", ["#a", "~"]),
        ('p ${{ v }} \\{{ v }} "${{ v }}"', "HOME", ["$HOME", "\\HOME", "$HOME"]),
        ("p {{ v }}>&1", 2, ["2"]),
        ("p $(( 2 * {{ v }} )) $((1 -{{ v }}))", " -4\n", ["-8", "5"]),
        ("p $(( ${no:-{{ v }}} + 1 ))", 4, ["5"]),
        ("X=v4; p $(( ${X#{{ v }}} + 1 ))", "v", ["5"]),
        ("A_B=1; p ${A_{{ v }}}", "B", ["1"]),
        ("{{ v | safe }}; p b", "X=a; p $X", ["a", "b"]),
        ("p {{ v | safe }}{{ '* ' }}'", "'", ["* "]),
    ],
)
def test_value_expands_to_expected_words(shell, template, value, expected_words):
    assert shell(template, v=value) == expected_words


@pytest.mark.parametrize(
    ("template", "value", "message"),
    [
        ("echo $(( {{ v }} ))", SUBSCRIPT_INJECTION, "not a number"),
        ('echo "$(( 1 + "{{ v }}" ))"', "x", "not a number"),
        ("echo $(( ${no:-{{ v }}} ))", SUBSCRIPT_INJECTION, "not a number"),
        ('echo $(( ${no:-"{{ v }}"} ))', SUBSCRIPT_INJECTION, "not a number"),
        ("echo $[{{ v }}]", SUBSCRIPT_INJECTION, "not a number"),
        ("if (( {{ v }} > 1 )); then :; fi", "", "not a number"),
        ("for ((i = 0; i < {{ v }}; i++)); do :; done", SUBSCRIPT_INJECTION, "not a number"),
        ("[[ '{{ v }}' -eq 1 ]]", SUBSCRIPT_INJECTION, "not a number"),
        ("[[ a && (1 -lt {{ v }}) ]]", SUBSCRIPT_INJECTION, "not a number"),
        ("echo ${x:{{ v }}}", SUBSCRIPT_INJECTION, "not a number"),
        ("cat <<END\n$(( {{ v }} ))\nEND", SUBSCRIPT_INJECTION, "not a number"),
        ("[[ -v {{ v }} ]]", SUBSCRIPT_INJECTION, "subscript"),
        ("echo ${A[{{ v }}]}", SUBSCRIPT_INJECTION, "subscript"),
        ("echo ${A[B[0] + {{ v }}]}", SUBSCRIPT_INJECTION, "subscript"),
        ("A[{{ v }}]=1", SUBSCRIPT_INJECTION, "subscript"),
        ("A[ {{ v }} ]=1", SUBSCRIPT_INJECTION, "subscript"),
        ("A=([{{ v }}]=1)", SUBSCRIPT_INJECTION, "subscript"),
        ("cat <<'END'\n{{ v }}\nEND", "a\nEND\ntouch ran", "delimiter"),
        ("cat <<'END'\nE{{ v }}\nEND", "ND", "delimiter"),
        ("X=$(cat <<'END'\n{{ v }}\nEND\n)", "END)\ntouch ran", "delimiter"),
        ("cat <<-'END'\n\t{{ v }}\nEND", "a\n\tb", "tabs"),
        ("X=$(cat <<'END'\n{{ v }}\nEND\n)", "\x01\x7f", "bash would drop"),
        ("cat <<{{ v }}\n", "END", "delimiter"),
        ("echo '{{ v }}'", "a\0b", "NUL"),
        ("$(" * 2000 + "{{ v }}", "a", "nested"),
    ],
    ids=lambda text: text[:40],
)
def test_unquotable_value_is_rejected(template, value, message):
    with pytest.raises(TemplateError, match=message):
        render_script(template, v=value)


def test_mutated_script_preserves_every_value_or_is_rejected():
    rng = random.Random(1)
    fragments = [*FRAGMENTS, "{{ v }}", "<<", "<<'", "$((", "${", "[[ ", " ]]", "case ", " -eq ", "$'"]
    for _ in range(2000 * FUZZ_MULTIPLIER):
        tokens = re.findall(
            r"(?s)\{\{ .*? \}\}|.",
            rng.choice(POSIX_TEMPLATES[5:] + BASH_TEMPLATES) + "\n" + rng.choice(POSIX_TEMPLATES[5:]),
        )
        for _ in range(rng.randint(1, 5)):
            index = rng.randint(0, len(tokens))
            tokens[index : index + rng.choice([0, 0, 1, 4])] = [rng.choice(fragments)]
        with contextlib.suppress(TemplateError):
            rendered = COMPILER.compile_text("".join(tokens) + " THE-END", PARAM, "traced")(Scope({"v": 987654}))
            text = render_shell_script(rendered)
            assert (text.count("987654"), text[-7:]) == (rendered.count("987654"), "THE-END")


def test_value_is_quoted_in_commands_scripts_and_arguments(cli):
    script_params = {"interpreter": "sh", "content": "#!/bin/sh\nprintf %s '{{ v }}'"}
    steps = [
        make_shell_step("command", "printf %s '{{ v }}'"),
        make_shell_step("argument", "printf %s\n", params={"args": ["{{ v }}"]}),
        make_shell_step("environment", 'printf %s "$V"', params={"env": {"V": "{{ v }}"}}),
        {"name": "script", "type": "script_exec", "params": script_params},
    ]
    large = make_shell_step("large", 'printf %s "{{ v | ljust:1000000 }}" | wc -c')
    cli.run_workflow(
        make_workflow_file(
            *steps, large, make_shell_step("code", "{{ code }}"), vars={"v": SPECIAL_TEXT, "code": "echo a | tr a b"}
        )
    )
    assert [cli.get_output(step["name"])["stdout"] for step in steps] == [SPECIAL_TEXT] * 4
    assert (int(cli.get_output("large")["stdout"]), cli.get_output("code")["stdout"]) == (1_000_000, "b\n")
    assert not (cli.dir / "ran").exists()


@pytest.mark.parametrize(
    ("step_type", "params", "is_rejected"),
    [
        ("script_exec", {"interpreter": "/bin/bash -e", "content": "ls {{ home }}"}, True),
        ("script_exec", {"interpreter": "bash", "content": "ls {{ home | safe }}"}, False),
        ("script_exec", {"interpreter": "python3", "content": "print('{{ home }}')"}, False),
        ("k8s_job", {"image": "i", "command": ["sh", "-c"], "args": "ls {{ home }}"}, True),
        ("k8s_job", {"image": "i", "command": ["ls", "--path={{ home }}"]}, False),
    ],
)
def test_shell_script_rejects_value_with_unexpanded_variable(cli, step_type, params, is_rejected):
    source = cli.write_source(
        make_workflow_file({"name": "s", "type": step_type, "params": params}, vars={"home": "$HOME/x"})
    )
    result = cli("validate", source, code=int(is_rejected))
    assert ('not expand the $, ` or ~ in "home"' in result.out + result.err) == is_rejected

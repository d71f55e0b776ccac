"""With one name or key misspelled, a generated workflow never completes with different effects.

MARKOV_TEST_FUZZ multiplies the number of workflows.
"""

import os
import random
import re
import string

import pytest

from support.fork_server import ForkedCli

FUZZ_MULTIPLIER = int(os.environ.get("MARKOV_TEST_FUZZ", "1"))
MUTATIONS_PER_WORKFLOW = 12

# `<word>` marks a name or key that may be misspelled. `$word` is replaced by a random value, and `@` by the index of
# the fragment. Nothing is marked before `| default` or `is defined`, where a missing name is no error.
SOURCE = """
<vars>:
  <dry_run>: $flag
  <region>: eu
  <replicas>: $number
  <service>: {<enabled>: $flag, <limits>: {<memory>: $number}}
  <servers>: [{<address>: a, <drained>: $flag}, {address: b, drained: $flag}]
<rules>:
  - {<name>: <classify>, <when>: <replicas> > 2, <set_fact>: {<sensitive>: true}}
  - {name: <protect>, when: <sensitive> and <approved> != true, <action>: <skip>, <salience>: 5}
<workflows>:
  - name: <deploy>
    <vars>: {<region>: us, <channel>: stable}
    <steps>: [{name: install, type: shell_exec, params: {command: "echo {{ <region> }} {{ <channel> }} >> log"}}]
  - name: <advance>
    steps: [{name: mark, type: shell_exec, params: {command: "echo {{ <position> }} >> log"}}]
  - name: <main>
    <always>: [{name: finish, type: shell_exec, when: not <dry_run>, params: {command: "echo {{ <region> }} >> log"}}]
    steps:
"""
LOG_STEP = '<type>: <shell_exec>, <params>: {<command>: "echo @ %s >> log"}'
FRAGMENTS = [
    ["<when>: $condition, " + LOG_STEP % ""],
    [LOG_STEP % "{% if $condition %}yes{% endif %} {{ <service>.<limits>.<memory> + <replicas> }}"],
    [
        "<for_each>: <servers>, <as>: <machine>, <for_each_when>: not <machine>.<drained>, concurrency: 1, "
        + LOG_STEP % ""
    ],
    ["for_each: <servers> | <pluck>('<address>'), as: <target>, concurrency: 1, " + LOG_STEP % "{{ <target> }}"],
    [
        "type: set_fact, vars: {<is_ready>: false}",
        'type: set_fact, <vars>: {<is_ready>: "{{ $condition }}"}',
        "when: <is_ready>, " + LOG_STEP % "",
    ],
    ["type: set_fact, vars: {<is_large>: <replicas> >= 2}", "when: not <is_large>, " + LOG_STEP % ""],
    [
        "type: shell_exec, params: {command: echo 1}, register: <probe>",
        "type: shell_exec, params: {command: echo $number}, <register>: <probe>",
        "when: <probe>.<stdout> > 1 and not <probe>.<failed>, " + LOG_STEP % "",
    ],
    [
        (
            "type: shell_exec, params: {command: exit 3}, <ignore_errors>: true, register: <check>,"
            " <failed_when>: <result>.<exit_code> > $number"
        ),
        "when: <check>.<failed>, " + LOG_STEP % "",
    ],
    ['<workflow>: <deploy>, <vars>: {<channel>: "{{ <region> }}"}'],
    ["workflow: deploy, <pass>: [<region>]"],
    [
        (
            'workflow: <advance>, vars: {<position>: "{{ <repeat>.<previous>.<position> + 1 }}"},'
            " <repeat>: {<until>: <position> >= 2 or <dry_run>, <max>: 3}"
        )
    ],
    [
        "type: <gate>, <rules>: [<classify>, <protect>], register: <verdict>",
        "when: <verdict>.<action> != 'skip', " + LOG_STEP % "",
    ],
    [
        "type: assert, <that>: [$condition], ignore_errors: true, register: <claim>",
        "when: <claim>.failed, " + LOG_STEP % "",
    ],
]
CONDITIONS = ["<dry_run>", "not <dry_run>", "<service>.<enabled>", "<service>.<enabled> != true", "<approved>"]
CONDITIONS += ["<region> == 'eu'", "<replicas> < 3", "service.optional or <dry_run>", "<servers>.0.<drained> == false"]
FLAGS = ["--var <dry_run>=$flag", "--var <replicas>=$number", "--var <region>=ap"]
MARKED_WORD = r"<(\w+)>"


def generate_case(rng):
    """Return the marked command-line flags on the first line, followed by the marked source."""
    steps = [step for fragment in rng.sample(FRAGMENTS, 4) for step in fragment]
    steps.append("when: $condition, " + LOG_STEP % "{{ dry_run }} {{ replicas }} {{ approved }}")
    lines = [f"      - {{name: step{index}, {step.replace('@', str(index))}}}\n" for index, step in enumerate(steps)]
    text = " ".join(["--var <approved>=$flag", *rng.sample(FLAGS, 2)]) + SOURCE + "".join(lines)
    choices = {"flag": ["true", "false"], "number": "1234", "condition": CONDITIONS}
    return re.sub(r"\$(\w+)", lambda match: rng.choice(choices[match[1]]), text)


def misspell_word(rng, word):
    index = rng.randrange(len(word) - 1)
    head = word[:index]
    current = word[index]
    following = word[index + 1]
    tail = word[index + 2 :]
    letter = rng.choice(string.ascii_lowercase)
    edits = [following, following + current, letter + following, letter + current + following]
    candidates = {head + edit + tail for edit in edits} | {word.capitalize(), word.replace("_", "")}
    return rng.choice(sorted(candidates - {word}))


def run_case(directory, fork_server, text):
    """Run the case in `text`, and return the command's result and the lines of the file `log`."""
    flags, _, source = re.sub(MARKED_WORD, r"\1", text).partition("\n")
    cli = ForkedCli(directory, fork_server)
    return cli.run_workflow(source, *flags.split(), code=None), cli.read_lines("log")


@pytest.mark.parametrize("seed", range(12 * FUZZ_MULTIPLIER))
def test_misspelled_workflow_never_completes_with_different_effects(tmp_path, fork_server, seed):
    rng = random.Random(seed)
    text = generate_case(rng)
    result, expected = run_case(tmp_path / "original", fork_server, text)
    assert result.code == 0, result
    for index, match in enumerate(rng.sample(list(re.finditer(MARKED_WORD, text)), MUTATIONS_PER_WORKFLOW)):
        misspelling = misspell_word(rng, match[1])
        mutant = text[: match.start()] + misspelling + text[match.end() :]
        result, effects = run_case(tmp_path / str(index), fork_server, mutant)
        assert result.code != 0 or effects == expected, f"{match[1]} as {misspelling} in:\n{mutant}"

"""The write_file step."""

import os
import stat

import pytest

from markov import ValidationError
from markov_ext.steps.write_file import parse_mode
from support.builders import make_loop_keys, make_workflow_file


def make_write_step(path, content="new", **params):
    return {"name": path, "type": "write_file", "params": {"path": path, "content": content, **params}}


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_strings_are_written_verbatim_and_maps_as_json(cli):
    contents = {"text": "é\r\n'$x'", "json": '{"a":1}', "map": {"é": ["{{ n }}"]}, "empty": "", "null": "{{ null }}"}
    cli.run_workflow(
        make_workflow_file(
            *(make_write_step(f"a/b/{name}", content) for name, content in contents.items()), vars={"n": 1}
        )
    )
    file_contents = [(cli.dir / "a/b" / name).read_bytes().decode() for name in contents]
    assert file_contents == ["é\r\n'$x'", '{"a":1}', '{\n  "é": [\n    1\n  ]\n}\n', "", ""]
    assert cli.get_output("a/b/text") == {"path": "a/b/text", "bytes": 8}
    assert len(os.listdir(cli.dir / "a/b")) == 5


def test_mode_accepts_every_octal_notation(cli):
    literals = ["0664", "0o664", "664", "'0664'", "'664'", "'{{ octal }}'", "'{{ digits }}'"]
    step = "  - {name: s%d, type: write_file, params: {path: d/e/%d, content: x, mode: %s, dir_mode: 0770}}\n"
    steps = "".join(step % (index, index, literal) for index, literal in enumerate(literals))
    cli.run_workflow("vars: {octal: 0664, digits: 664}\nworkflows:\n- name: main\n  steps:\n" + steps, umask=0o077)
    assert [get_mode(path) for path in (cli.dir / "d/e").iterdir()] == [0o664] * len(literals)
    assert get_mode(cli.dir / "d") == get_mode(cli.dir / "d/e") == 0o770


@pytest.mark.parametrize("digits", [400, 440, 444, 555, 600, 640, 644, 660, 664, 666, 700, 750, 755, 775, 1777, 2775])
def test_number_is_read_as_octal_digits(digits):
    assert parse_mode(digits) == parse_mode(f"0{digits}") == int(str(digits), 8)


@pytest.mark.parametrize("expected", [0o600, 0o755, 0o700, 0o666])
def test_unambiguous_decimal_mode_is_accepted(expected):
    assert parse_mode(expected) == expected


@pytest.mark.parametrize(("value", "literals"), [(420, '"0420" or "0644"'), (500, '"0500" or "0764"')])
def test_ambiguous_numeric_mode_is_rejected_with_alternatives(value, literals):
    with pytest.raises(ValidationError, match=f"write it with a leading zero: {literals}"):
        parse_mode(value)


@pytest.mark.parametrize("value", [511, 604, 9999, -1, True, 6.44, "u+x", "88", [1]])
def test_invalid_mode_is_rejected(value):
    with pytest.raises(ValidationError):
        parse_mode(value)


def test_replacement_is_atomic_and_preserves_mode_and_symlink(cli):
    for name in ("kept", "changed", "target"):
        (cli.dir / cli.write_file(name, "old text")).chmod(0o751)
    (cli.dir / "link").symlink_to("target")
    with open(cli.dir / "kept") as reader:
        cli.run_workflow(
            make_workflow_file(
                make_write_step("kept"),
                make_write_step("changed", mode="600"),
                make_write_step("link"),
                make_write_step("fresh"),
            ),
            umask=0o027,
        )
        assert reader.read() == "old text"
    names = ("kept", "changed", "target", "fresh")
    expected = [("new", mode) for mode in (0o751, 0o600, 0o751, 0o640)]
    assert [(cli.read_file(name), get_mode(cli.dir / name)) for name in names] == expected
    assert (cli.dir / "link").is_symlink()


def test_concurrent_items_append_without_data_loss(cli):
    cli.run_workflow(
        make_workflow_file(
            {**make_write_step("new/log", "{{ item }}\n", append="yes"), **make_loop_keys("40 | seq"), "concurrency": 8}
        )
    )
    assert sorted(map(int, cli.read_lines("new/log"))) == [*range(1, 41)]


def test_fifo_and_stdout_are_written_in_place(cli):
    os.mkfifo(cli.dir / "pipe")
    with (
        open(os.open(cli.dir / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe,
        open(cli.dir / "out", "a") as output_file,
    ):
        cli.run_workflow(
            make_workflow_file(make_write_step("pipe"), make_write_step("/dev/stdout", "hello\n")), stdout=output_file
        )
        assert pipe.read() == "new"
    assert cli.read_lines("out") == ["hello", "run r completed successfully"]


@pytest.mark.parametrize("path", ["/dev/stdout", "/dev/fd/1", "/dev/../dev//stdout", "link"])
def test_redirected_stdout_is_not_overwritten(cli, path):
    (cli.dir / "link").symlink_to("/dev/stdout")
    with open(cli.dir / "out", "w") as output_file:
        cli.run_workflow(
            make_workflow_file({**make_write_step(path, "{{ item }}\n"), "name": "w", **make_loop_keys(["a", "a"])}),
            stdout=output_file,
        )
    assert cli.read_lines("out") == ["a", "a", "run r completed successfully"]


def test_redirected_stderr_is_not_overwritten(cli):
    with open(cli.dir / "err", "w") as error_file:
        cli.run_workflow(make_workflow_file(make_write_step("/dev/stderr", "hello\n")), stderr=error_file)
    assert cli.read_lines("err").count("hello") == 1


def test_inherited_descriptor_shares_its_offset(cli):
    with open(cli.dir / "extra", "wb", buffering=0) as inherited_file:
        cli.run_workflow(
            make_workflow_file(make_write_step(f"/dev/fd/{inherited_file.fileno()}")),
            pass_fds=[inherited_file.fileno()],
        )
        inherited_file.write(b", then more")
    assert cli.read_file("extra") == "new, then more"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/dev/fd/3", "cannot write /dev/fd/3: Bad file descriptor"),
        ("/dev/fd/999", "cannot write /dev/fd/999: Bad file descriptor"),
        ("src", "cannot write src: Is a directory"),
        ("src/flow.yaml/x", "cannot write src/flow.yaml/x: Not a directory"),
        ("new/", 'param "path" must name a file'),
        ("a\0b", "embedded null"),
    ],
)
def test_unwritable_path_fails_without_leaving_temporary_file(cli, path, message):
    assert message in cli.run_workflow(make_workflow_file({**make_write_step(path), "name": "w"}), code=1).err
    assert not list(cli.dir.glob("**/*.tmp"))

"""Digests of a source tree, and the three modes of --source-integrity."""

import json
import os
import socket

import pytest

import markov
from support.builders import make_failing_step, make_logging_step, make_workflow_file
from support.interruption import build_callback_flags, dump_store, execute_write, read_events, read_log

WORKFLOW_FILE = make_workflow_file(make_logging_step("a"), make_failing_step())
STRICT_FLAGS = ("--source-integrity", "strict")


def list_tree_files(directory):
    return sorted(markov.SourceTree(str(directory), []).files)


def list_source_checks(cli):
    return cli.query_store("SELECT * FROM source_checks ORDER BY checked_at")


def get_stored_digest(cli):
    return cli.query_store("SELECT source_digest FROM runs WHERE run_id = 'r'")[0]["source_digest"]


class TestDigest:
    def test_digest_matches_known_value(self, tmp_path):
        (tmp_path / "a.yaml").write_text("x\n")
        (tmp_path / "l").symlink_to("a.yaml")
        digest = "1be7304e5d7d34b27367dd98a965b249e7964e8ade304f279eabc58705b242dc"
        assert markov.SourceTree(str(tmp_path), []).digest == digest

    def test_digest_depends_only_on_names_contents_links_and_execute_bit(self, tmp_path):
        path = tmp_path / "a"
        link = tmp_path / "l"
        path.write_text("x")
        digests = [markov.SourceTree(str(tmp_path), []).digest]

        def is_digest_new():
            digests.append(markov.SourceTree(str(tmp_path), []).digest)
            return digests[-1] not in digests[:-1]

        path.chmod(0o600)
        os.utime(path, (0, 0))
        (tmp_path / "empty").mkdir()
        assert not is_digest_new()
        for action in (
            lambda: path.chmod(0o610),
            lambda: path.write_text("y"),
            lambda: path.rename(tmp_path / "b"),
            lambda: link.symlink_to("."),
            lambda: (link.unlink(), link.symlink_to("nowhere")),
        ):
            action()
            assert is_digest_new()

    def test_digest_excludes_git_sockets_and_fifos(self, cli, monkeypatch):
        for name in ("a", ".git/HEAD", "module/.git", ".gitignore"):
            cli.write_file(name, "x")
        os.mkfifo(cli.dir / "fifo")
        monkeypatch.chdir(cli.dir)  # a socket's path must be short
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("socket")
            assert list_tree_files(cli.dir) == [".gitignore", "a"]

    @pytest.mark.parametrize(
        "format_text", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n")], ids=["plain", "windows"]
    )
    def test_markovignore_is_applied_and_included_in_digest(self, cli, format_text):
        expected_files = ["a.yaml", "docs/build", "sub/top.txt"]
        for name in (*expected_files, "x.log", "sub/y.log", "build/z", "sub/build/z", "top.txt", "cache/a/b"):
            cli.write_file(name, "x")
        cli.write_file(".markovignore", format_text("*.log\n# a note\n\nbuild/\n/top.txt\ncache\n.*\n").encode())
        assert list_tree_files(cli.dir) == [".markovignore", *expected_files]

    @pytest.mark.parametrize(("limit_name", "limit_value"), [("MAX_TREE_FILES", 3), ("MAX_TREE_BYTES", 6)])
    def test_no_file_is_read_when_tree_exceeds_limit(self, cli, monkeypatch, limit_name, limit_value):
        monkeypatch.setattr(markov, limit_name, limit_value)
        for name in "abc":
            cli.write_file(name, "xx")
        assert markov.SourceTree(str(cli.dir), []).digest
        cli.write_file("d", "x")
        monkeypatch.setattr(markov, "compute_file_digest", pytest.fail)
        assert markov.SourceTree(str(cli.dir), []).digest is None


class TestModes:
    @pytest.fixture
    def cli_with_drift(self, cli_with_each_store):
        cli_with_each_store.write_file("src/gone.txt", "x")
        cli_with_each_store.write_file("src/scripts/job.sh", "x")
        cli_with_each_store.run_workflow(WORKFLOW_FILE, code=1)
        (cli_with_each_store.dir / "src/gone.txt").unlink()
        (cli_with_each_store.dir / "src/scripts/job.sh").chmod(0o755)
        cli_with_each_store.write_file("src/new.txt", "x")
        cli_with_each_store.write_file("ok", "")
        return cli_with_each_store

    def test_warn_mode_resumes_and_records_drift(self, cli_with_drift):
        original_digest = get_stored_digest(cli_with_drift)
        assert (
            "changed scripts/job.sh; added new.txt; removed gone.txt"
            in cli_with_drift.resume_run(*build_callback_flags(cli_with_drift)).err
        )
        (check,) = list_source_checks(cli_with_drift)
        assert (check["mode"], check["expected_digest"], bool(check["source_drifted"])) == (
            "warn",
            original_digest,
            True,
        )
        assert json.loads(check["drift_json"]) == {
            "added": ["new.txt"],
            "removed": ["gone.txt"],
            "changed": ["scripts/job.sh"],
        }
        assert get_stored_digest(cli_with_drift) == original_digest != check["observed_digest"]
        (event,) = read_events(cli_with_drift, "run_resumed")
        assert (event["source_drifted"], event["observed_source_digest"]) == (True, check["observed_digest"])
        status = cli_with_drift("status", "r").out
        assert original_digest in status and "Source check: warn" in status

    def test_strict_mode_reports_both_digests_and_accepts_restored_source(self, cli_with_drift):
        before = dump_store(cli_with_drift, but=["source_checks"])
        error_text = cli_with_drift.resume_run(*STRICT_FLAGS, "--rewind", "a", "--var", "x=1", code=1).err
        (check,) = list_source_checks(cli_with_drift)
        assert (
            check["expected_digest"] in error_text
            and check["observed_digest"] in error_text
            and "new.txt" in error_text
        )
        assert dump_store(cli_with_drift, but=["source_checks"]) == before
        (cli_with_drift.dir / "src/new.txt").rename(cli_with_drift.dir / "src/gone.txt")
        (cli_with_drift.dir / "src/scripts/job.sh").chmod(0o644)
        cli_with_drift.resume_run(*STRICT_FLAGS)
        assert [(row["mode"], bool(row["source_drifted"])) for row in list_source_checks(cli_with_drift)] == [
            ("strict", True),
            ("strict", False),
        ]

    def test_off_mode_computes_no_digest(self, cli_with_drift):
        assert "changed" not in cli_with_drift.resume_run("--source-integrity", "off").err
        (check,) = list_source_checks(cli_with_drift)
        assert (check["mode"], check["observed_digest"], bool(check["source_drifted"])) == ("off", "", False)


def test_drift_message_truncates_list_and_escapes_control_characters(cli_with_each_store):
    cli_with_each_store.run_workflow(WORKFLOW_FILE, code=1)
    for name in (os.fsdecode(b"\x01\xff\x1b[2J"), *(f"f{number:02}" for number in range(24))):
        cli_with_each_store.write_file(f"src/{name}", "x")
    error_text = cli_with_each_store.resume_run(*STRICT_FLAGS, code=1).err
    assert error_text.endswith("f08 and 15 more\n") and "\x1b" not in error_text


def test_store_and_event_log_in_source_directory_are_not_drift(cli):
    cli.write_file(
        "flow.yaml", make_workflow_file({"name": "no", "type": "assert", "that": ["fine"]}, vars={"fine": False})
    )
    cli("run", "flow.yaml", "--run-id", "r", *build_callback_flags(cli), code=1)
    cli.resume_run(*STRICT_FLAGS, "--var", "fine=true")


def test_identical_trees_share_one_file_list(cli_with_each_store):
    cli_with_each_store.run_workflow(WORKFLOW_FILE, code=1)
    cli_with_each_store("run", "src/flow.yaml", code=1)
    assert len(cli_with_each_store.query_store("SELECT digest FROM source_trees")) == 1


def test_remounted_config_map_passes_strict_mode(cli_with_each_store):
    def mount_config_map(directory, version_directory):
        cli_with_each_store.write_file(
            f"{directory}/{version_directory}/workflows/main.yaml", WORKFLOW_FILE["workflows"][0]
        )
        (cli_with_each_store.dir / directory / "..data").symlink_to(version_directory)
        (cli_with_each_store.dir / directory / "workflows").symlink_to("..data/workflows")

    mount_config_map("pod1", "..2025_01_15_10_30_00.111")
    mount_config_map("pod2", "..2025_01_15_11_00_00.222")
    cli_with_each_store("run", "pod1", "--run-id", "r", code=1)
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store("run", "pod2", "--run-id", "r", "--resume", *STRICT_FLAGS)
    assert read_log(cli_with_each_store) == ["a", "fragile"]


def test_tree_over_one_gibibyte_has_no_digest_and_fails_strict_mode(cli):
    cli.write_file("src/video", "")
    os.truncate(cli.dir / "src/video", (1 << 30) + 1)
    assert ".markovignore" in cli.run_workflow(WORKFLOW_FILE, code=1).err
    assert get_stored_digest(cli) is None
    assert "no digest" in cli.resume_run(*STRICT_FLAGS, code=1).err
    cli.write_file("ok", "")
    cli.resume_run()


def test_strict_mode_rejects_run_without_digest(cli_with_each_store):
    cli_with_each_store.run_workflow(WORKFLOW_FILE, code=1)
    execute_write(cli_with_each_store, "UPDATE runs SET source_digest = NULL")
    assert "no digest" in cli_with_each_store.resume_run(*STRICT_FLAGS, code=1).err


def test_unreadable_file_is_hashed_by_name_and_fails_strict_mode(cli, monkeypatch):
    compute_file_digest = markov.compute_file_digest

    def compute_digest_or_deny(path):  # file permissions do not apply to root
        if path.endswith("private"):
            raise PermissionError
        return compute_file_digest(path)

    cli.write_file("src/private", "x")
    cli.run_workflow(WORKFLOW_FILE, code=1)
    monkeypatch.setattr(markov, "compute_file_digest", compute_digest_or_deny)
    tree = markov.SourceTree(str(cli.dir / "src"), [])
    assert tree.unreadable_paths == ["private"] and "private" in tree.files
    execute_write(cli, "UPDATE runs SET source_digest = ?", tree.digest)
    args = markov.parse_command_line(["resume", "r", *STRICT_FLAGS, "--state-store", cli.store])
    session = markov.RunSession(args, markov.PlainLog())
    with pytest.raises(markov.MarkovError, match="private cannot be read"):
        markov.ResumePlanner(session, "r").execute_resume()
    session.close()

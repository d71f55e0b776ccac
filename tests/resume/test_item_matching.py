"""A resumed loop whose list or key was edited neither repeats nor omits an item."""

import pytest

from support.builders import make_call_step, make_shell_step, make_workflow, make_workflow_file

pytestmark = pytest.mark.parametrize("is_call", [False, True], ids=["step", "call"])


def make_loop_file(is_call, at_most_once=False, **keys):
    """A loop over `items`. Each item logs its `id`, and fails while the file `bad-<id>` exists."""
    work = make_shell_step("work", "echo {{ x.id }} >> log; test ! -e bad-{{ x.id }}", at_most_once=at_most_once)
    loop = {"for_each": "items", "as": "x", "concurrency": 1, "register": "all", **keys}
    step = make_call_step("work", "child", **loop) if is_call else {**work, **loop}
    after = make_shell_step("after", "echo {{ all | pluck:'x.id' | join:',' }} > result")
    return make_workflow_file(
        step, after, workflows=[make_workflow("child", work)], vars={"items": [{"id": 3}, {"id": 2}, {"id": 1}]}
    )


def build_items_flag(*ids):
    return "--var", "items=[" + ",".join(f'{{"id": {item_id}}}' for item_id in ids) + "]"


def run_with_failing_item(cli, item_id, content):
    cli.write_file(f"bad-{item_id}", "")
    cli.run_workflow(content, code=1)
    (cli.dir / f"bad-{item_id}").unlink()


def test_added_key_keeps_completed_items_when_keys_look_like_indexes(cli_with_each_store, is_call):
    run_with_failing_item(cli_with_each_store, 1, make_loop_file(is_call))
    cli_with_each_store.write_source(make_loop_file(is_call, for_each_key="id"))
    cli_with_each_store.write_file("bad-4", "")
    cli_with_each_store.resume_run(*build_items_flag(0, 1, 2, 4, 3), code=1)
    (cli_with_each_store.dir / "bad-4").unlink()
    cli_with_each_store.resume_run(*build_items_flag(4, 3, 2, 1, 0))
    assert cli_with_each_store.read_lines("log") == list("3210144")
    assert cli_with_each_store.read_lines("result") == ["4,3,2,1,0"]


@pytest.mark.parametrize("keys", [{}, {"for_each_key": "name"}], ids=["removed", "changed"])
def test_changed_key_is_rejected_until_restored(cli, is_call, keys):
    run_with_failing_item(cli, 1, make_loop_file(is_call, for_each_key="id"))
    cli.write_source(make_loop_file(is_call, **keys))
    for _ in range(2):
        error_text = cli.resume_run("--var", 'items=[{"id": 1, "name": 2}]', code=1).err
        assert 'its items began with for_each_key "id"; put that back, or rewind to work' in error_text
    cli.write_source(make_loop_file(is_call, for_each_key="id"))
    cli.resume_run()
    assert cli.read_lines("log") == list("3211")


def test_completed_item_at_new_index_is_not_repeated(cli, is_call):
    run_with_failing_item(cli, 2, make_loop_file(is_call, max_failures=0, concurrency=3))
    assert (
        "completed at index 2 has moved; give the loop a for_each_key"
        in cli.resume_run(*build_items_flag(3, 1), code=1).err
    )
    cli.write_source(make_loop_file(is_call, for_each_key="id"))
    cli.resume_run()
    assert sorted(cli.read_lines("log")) == list("123") and cli.read_lines("result") == ["3,1"]


@pytest.mark.parametrize("last_item", ['{"id": 1}', '{"id": 1, "note": "edited"}'])
def test_added_key_does_not_bypass_at_most_once(cli, is_call, last_item):
    run_with_failing_item(cli, 1, make_loop_file(is_call, at_most_once=True))
    cli.write_source(make_loop_file(is_call, at_most_once=True, for_each_key="id"))
    for _ in range(2):
        assert "--force" in cli.resume_run("--var", f'items=[{{"id": 2}}, {{"id": 3}}, {last_item}]', code=1).err
    cli.resume_run("--force")
    assert cli.read_lines("log") == list("3211")


def test_matched_item_is_identified_by_key_after_its_value_changes(cli, is_call):
    cli.write_file("bad-1", "")
    cli.run_workflow(make_loop_file(is_call), code=1)
    cli.write_source(make_loop_file(is_call, for_each_key="id"))
    cli.resume_run(code=1)
    (cli.dir / "bad-1").unlink()
    cli.resume_run("--var", 'items=[{"id": 1, "v": 2}, {"id": 3, "v": 2}]')
    assert cli.read_lines("log") == list("32111") and cli.read_lines("result") == ["1,3"]


def test_added_key_matches_completed_duplicate_item(cli, is_call):
    content = make_loop_file(is_call)
    for workflow in content["workflows"]:
        workflow["steps"][0].get("params", {})["command"] = "echo {{ x.id }} >> log; test $(wc -l < log) != 2"
    cli.run_workflow(content, *build_items_flag(1, 1, 2), code=1)
    cli.write_source(make_loop_file(is_call, for_each_key="id"))
    cli.resume_run(*build_items_flag(1, 2))
    assert cli.read_lines("log") == list("112")


def test_error_suggests_entry_workflow_step_for_rewind(cli, is_call):
    def make_nested_file(**keys):
        content = make_loop_file(is_call, **keys)
        content["workflows"][0]["name"] = "loop"
        return {**content, "workflows": [make_workflow("main", make_call_step("outer", "loop")), *content["workflows"]]}

    run_with_failing_item(cli, 1, make_nested_file())
    assert "or rewind to outer" in cli.resume_run(*build_items_flag(1, 2, 3), code=1).err
    cli.resume_run("--rewind", "outer")
    assert cli.read_lines("log") == list("321123")


@pytest.mark.parametrize("keys", [{}, {"for_each_key": "id"}])
def test_reordered_secret_list_is_rejected(cli, is_call, keys):
    first_id = "a" * 29
    second_id = "b" * 29
    content = {**make_loop_file(is_call, **keys), "secrets": ["items"]}
    cli.write_file(f"bad-{second_id}", "")
    cli.run_workflow(content, *build_items_flag(f'"{first_id}"', f'"{second_id}"'), code=1)
    (cli.dir / f"bad-{second_id}").unlink()
    assert (
        "the secret items is in another order"
        in cli.resume_run(*build_items_flag(f'"{second_id}"', f'"{first_id}"'), code=1).err
    )
    cli.resume_run(*build_items_flag(f'"{first_id}"', f'"{second_id}"'))
    assert cli.read_lines("log") == [first_id, second_id, second_id]

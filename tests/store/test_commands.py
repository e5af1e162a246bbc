"""The commands that look after a store, as an operator types them."""

import pytest

WORKFLOW = """
dag: {name: order, output: "{{ go }}"}
tasks: [{name: go, type: wait}]
"""


@pytest.mark.heavy
async def test_archive_show_erase_and_prune(project):
    project.write({"workflows/order.yaml": WORKFLOW, "hames.toml": '[archive]\nurl = "冷 storage"'})
    text = "收据 " * 2000
    for id in ("a", "b"):
        await project.signal(await project.run("order", id=id), "go", text)
    await project.run("order", id="waiting")
    assert project.cli("archive", "--json").json == {"archived": 0}
    assert project.cli("archive", "--older-than", "0").stdout == "Archived 2 runs to 冷 storage.\n"
    assert project.cli("show", "a", "--json").json["output"] == text
    assert project.cli("backup", "copy.db").returncode == 0
    assert project.cli("erase", "a").stdout == "Erased run a.\n"
    refused = project.cli("erase", "--all-of", "local")
    assert (refused.returncode, "waiting (waiting)" in refused.stderr) == (2, True)
    assert project.cli("prune", "--older-than", "0s", "--json").json == {"erased": 1}
    assert list((project.folder / "冷 storage").rglob("*.zip")) == []
    assert len(project.cli("list", "--json", env={"HAMES_STORE": "sqlite:///copy.db"}).json) == 3


@pytest.mark.heavy
async def test_only_a_flag_of_its_own_erases_all_that_a_user_has(project):
    project.write({"workflows/one.yaml": "{dag: {name: one}, tasks: [{name: t, type: value, value: 1}]}"})
    for user in ("ana", "bob"):
        project.cli("run", "one", "--id", user, "--user", user)
    for words in ("--user ana erase", "erase --user ana", "--user ana erase --all-of bob"):
        refused = project.cli(*words.split())
        assert (refused.returncode, "--all-of" in refused.stderr) == (2, True)
    assert project.cli("erase", "--all-of", "ana", "--json").json == {"erased": 1}
    assert [run["id"] for run in project.cli("list", "--json").json] == ["bob"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("archive", "set url under [archive]"),
        ("prune", "give --older-than"),
        ("prune --older-than soon", "'soon' is not a duration"),
        ("erase", "either a run or --all-of USER"),
        ("erase a --all-of ana", "either a run or --all-of USER"),
        ("erase nothing", "there is no run 'nothing'"),
        ("copy mysql://db", "must start with postgresql://"),
        ("backup copy.db --project ..", "there is no store at"),
    ],
)
async def test_mistakes_are_named(project, words, message):
    await project.engine()
    done = project.cli(*words.split())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.heavy
async def test_a_run_that_waits_in_sqlite_ends_in_postgres(project, postgres):
    url = postgres.new_database()
    project.write({"workflows/order.yaml": WORKFLOW})
    assert project.cli("run", "order", "--id", "a").returncode == 3
    assert project.cli("copy", url, "--json").json["rows"]["runs"] == 1
    project.write({"hames.toml": f'store = "{url}"'})
    assert project.cli("signal", "a", "go", "7", "--json").json["output"] == 7
    assert "pg_dump" in project.cli("backup", "copy.db").stderr

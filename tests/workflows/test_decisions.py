import pytest

from hames.errors import ModelError
from support.tasks import WAIT, note

OPTIONS = {
    "alert": note("alert", on_demand=True, description="Tell {{ everyone }}"),
    "file": note("file", on_demand=True),
}


async def test_a_model_chooses_among_the_tasks_on_demand_once_across_a_restart(flows, project):
    model = flows.model({"next_steps": ["file"]})
    route = {"type": "decision_node", "prompt_template": "What now?", "min": 1, "max": 1}
    options = {name: keys | {"depends_on": "go"} for name, keys in OPTIONS.items()}
    run = await flows.run({"route": route, "go": WAIT, **options, "after": note("{{ alert }}")})
    await project.restart()
    run = await project.signal(run, "go")
    assert (run["output"]["route"], flows.ledger) == ({"next_steps": ["file"]}, ["file"])
    assert (run["tasks"]["alert"], run["tasks"]["after"]) == ("skipped", "skipped")
    [request] = model.requests
    assert request.output_schema["properties"]["next_steps"]["items"]["enum"] == ["alert", "file"]
    assert request.prompt == "What now?" and "- alert: Tell {{ everyone }}" in str(request.messages[0])


async def test_a_model_cannot_choose_a_task_that_is_no_option(flows):
    flows.model(lambda request: {"next_steps": ["file"]})
    run = await flows.run({"route": {"type": "decision", "prompt_template": "?", "options": ["alert"]}, **OPTIONS})
    assert (run["status"], run["error"]["path"], flows.ledger) == ("failed", "route", [])


@pytest.mark.parametrize(
    ("next_steps", "ran"),
    [
        ("{{ ['alert', 'file', 'alert'] }}", ["alert", "file"]),
        ("{% if params %}\nalert\n{% else %}\nfile\n{% endif %}", ["file"]),
        (["{{ 'alert' if params else none }}"], []),
    ],
)
async def test_a_template_decides_with_a_list_or_a_name(flows, next_steps, ran):
    run = await flows.run({"route": {"next_steps": next_steps}, **OPTIONS})
    assert (run["output"]["route"], sorted(flows.ledger)) == ({"next_steps": ran}, ran)


@pytest.mark.parametrize("keys", [{"next_steps": "{{ ['route'] }}"}, {"next_steps": ["alert", "file"], "max": 1}])
async def test_a_choice_outside_the_options_or_bounds_runs_nothing(flows, keys):
    run = await flows.run({"route": keys, **OPTIONS})
    assert (run["error"]["code"], flows.ledger) == ("bad_decision", [])


async def test_an_option_runs_once_if_any_of_its_decisions_chose_it(flows):
    routes = {
        "one": {"next_steps": ["alert"]},
        "two": {"next_steps": ["alert"]},
        "off": {"next_steps": ["file"], "condition": False},
    }
    run = await flows.run(routes | OPTIONS)
    assert (run["tasks"]["file"], flows.ledger) == ("skipped", ["alert"])


async def test_a_later_decision_has_by_default_only_the_options_that_can_still_run(flows):
    later = {"next_steps": "{{ 'file' if alert else none }}"}
    await flows.run({"first": {"next_steps": "alert"}, "later": later, **OPTIONS})
    assert flows.ledger == ["alert", "file"]


async def test_a_fallback_decides_when_the_model_cannot(flows):
    flows.model(ModelError("no", code="bad_key"))
    route = {"type": "decision", "prompt_template": "?", "on_error": "continue", "fallback": {"next_steps": ["alert"]}}
    run = await flows.run({"route": route, **OPTIONS})
    assert (run["tasks"]["route"], flows.ledger) == ("degraded", ["alert"])

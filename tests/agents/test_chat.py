from support.chat_server import ChatServer


def test_chat_streams_and_picks_up_where_it_left_off(project):
    with ChatServer("Hello there.", "Two.", "Three.") as server:
        model = f'[models.default]\nmodel = "m"\nbase_url = "{server.url}"'
        project.write({"hames.toml": model, "agents/a.toml": '[agent]\nname = "a"'})
        first, second = project.cli("chat", "a", input="Hi\n\n你好\n"), project.cli("chat", "a", input="More")
    assert (first.returncode, first.stdout, second.stdout) == (0, "Hello there.\nTwo.\n", "Three.\n")
    assert "Last reply: Two." in second.stderr and server.requests[-1]["stream"]
    said = [message["content"] for message in server.requests[-1]["messages"]]
    assert said == ["Hi", "Hello there.", "你好", "Two.", "More"]

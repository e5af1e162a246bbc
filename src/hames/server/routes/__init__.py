"""One router to a module. `hames.server.app` lists them."""

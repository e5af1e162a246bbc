"""Each module has one router. `hames.server.app` lists them."""

"""The inside of `hames.definitions.templates`. The sandbox process imports this too, so it stays light."""

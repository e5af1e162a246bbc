"""The ways in which a call reaches its tool. Each says when it is sure that nothing happened."""

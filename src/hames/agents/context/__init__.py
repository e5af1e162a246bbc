"""What an agent's model is shown: its memory, the window, compaction and recall."""

"""The tools that Hames itself offers to an agent. `features.py` says which an agent gets."""

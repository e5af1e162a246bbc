"""What each release has promised to keep: its public surface, and a store that it wrote."""

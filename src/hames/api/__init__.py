"""What `import hames` offers."""

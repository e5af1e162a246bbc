"""The program that runs a workflow file, and the planner that has a model write one."""

-- The worker that has the Python object which the run was started with, if that object is not the project's own.
-- While that worker lives, no other takes the run.
ALTER TABLE runs ADD COLUMN bound_to TEXT;

-- Events before archived_seq are in the archive, and the row stays as the run's tombstone. Only a new owner can
-- change a run, so while archived_epoch equals its epoch, the archive has all of it.
ALTER TABLE runs ADD COLUMN archived_seq BIGINT NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN archived_epoch BIGINT NOT NULL DEFAULT -1;
CREATE INDEX runs_to_archive ON runs (ended_at, uid) WHERE ended_at IS NOT NULL AND archived_epoch < epoch;
CREATE INDEX runs_by_end ON runs (ended_at, uid) WHERE ended_at IS NOT NULL;

-- A blob in the archive keeps its row, with empty data. Its newest holder is the likeliest to need it here.
DROP INDEX blob_holders_by_blob;
CREATE INDEX blob_holders_by_blob ON blob_holders (tenant, digest, holder);

CREATE INDEX effect_keys_by_run ON effect_keys (run);

-- Erased runs whose objects are still to be deleted from the archive.
CREATE TABLE archive_deletions (
    uid TEXT PRIMARY KEY
);

-- The wake time that Temporal was last told of, and when to tell it again if the run is still due.
ALTER TABLE runs ADD COLUMN offered_wake_at DOUBLE PRECISION;
ALTER TABLE runs ADD COLUMN offer_again_at DOUBLE PRECISION;

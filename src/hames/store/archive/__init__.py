"""The cold archive: each ended run as one object, in a folder or on S3."""

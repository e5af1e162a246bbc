-- Terms are made in Python, so each thread is indexed again from its blocks when it is next searched.
ALTER TABLE thread_blocks DROP COLUMN IF EXISTS embedding, DROP COLUMN terms, DROP COLUMN vector;
DROP FUNCTION IF EXISTS hames_vector(BYTEA);

-- The keyword index. Each term is prefixed with its collection, so that a search reads no other collection's postings.
-- Every search scans the list of pending entries, so that list is kept short.
CREATE INDEX passage_terms ON passages USING gin (
    array_to_tsvector(string_to_array(ltrim(replace(' ' || terms, ' ', ' ' || (id >> 28)::text || 'x')), ' '))
) WITH (gin_pending_list_limit = 64);

-- Signs are as good as random, so they do not compress.
ALTER TABLE sign_pages ALTER COLUMN signs SET STORAGE EXTERNAL;

CREATE FUNCTION hames_collection_deleted() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    DELETE FROM passages WHERE id >= old.id AND id < old.id + (1 << 28);
    DELETE FROM sign_pages WHERE id >= old.id AND id < old.id + (1 << 28);
    DELETE FROM sources WHERE collection = old.id;
    RETURN NULL;
END
$$;
CREATE TRIGGER collection_deleted AFTER DELETE ON collections FOR EACH ROW EXECUTE FUNCTION hames_collection_deleted();

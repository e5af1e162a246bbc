-- Terms are made in Python, so each thread is indexed again from its blocks when it is next searched.
ALTER TABLE thread_blocks DROP COLUMN terms;
ALTER TABLE thread_blocks DROP COLUMN vector;

-- The keyword index. Each term is prefixed with its collection, so that a search reads no other collection's postings.
CREATE VIRTUAL TABLE passage_terms USING fts5(terms, content = '', detail = none, columnsize = 0, tokenize = ascii);
INSERT INTO passage_terms (passage_terms, rank) VALUES ('secure-delete', 1);

CREATE TRIGGER passage_added AFTER INSERT ON passages WHEN new.terms != '' BEGIN
    INSERT INTO passage_terms (rowid, terms)
    VALUES (new.id, replace(' ' || new.terms, ' ', ' ' || (new.id >> 28) || 'x'));
END;
CREATE TRIGGER passage_deleted AFTER DELETE ON passages WHEN old.terms != '' BEGIN
    INSERT INTO passage_terms (passage_terms, rowid, terms)
    VALUES ('delete', old.id, replace(' ' || old.terms, ' ', ' ' || (old.id >> 28) || 'x'));
END;
CREATE TRIGGER collection_deleted AFTER DELETE ON collections BEGIN
    DELETE FROM passages WHERE id >= old.id AND id < old.id + (1 << 28);
    DELETE FROM sign_pages WHERE id >= old.id AND id < old.id + (1 << 28);
    DELETE FROM sources WHERE collection = old.id;
END;

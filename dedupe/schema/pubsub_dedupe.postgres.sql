CREATE TABLE IF NOT EXISTS pubsub_dedupe (
    key_hash   bytea       PRIMARY KEY,
    owner      bytea       NOT NULL,
    done       boolean     NOT NULL,
    expires_at timestamptz NOT NULL
);
CREATE INDEX IF NOT EXISTS pubsub_dedupe_idx ON pubsub_dedupe (expires_at);

CREATE TABLE IF NOT EXISTS pubsub_inbox (
    key_hash   bytea       PRIMARY KEY,
    expires_at timestamptz NOT NULL
);
CREATE INDEX IF NOT EXISTS pubsub_inbox_idx ON pubsub_inbox (expires_at);

CREATE TABLE IF NOT EXISTS pubsub_outbox (
    id         bigint      GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL,
    format     smallint    NOT NULL,
    envelope   text        NOT NULL,
    body       bytea       NOT NULL,
    attempts   integer     NOT NULL DEFAULT 0,
    retry_at   timestamptz NOT NULL DEFAULT 'epoch',
    last_error text
);
CREATE INDEX IF NOT EXISTS pubsub_outbox_idx ON pubsub_outbox (retry_at, id);

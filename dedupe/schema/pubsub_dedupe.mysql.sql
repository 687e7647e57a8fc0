CREATE TABLE IF NOT EXISTS pubsub_dedupe (
    key_hash   BINARY(32)     NOT NULL PRIMARY KEY,
    owner      VARBINARY(255) NOT NULL,
    done       BOOLEAN        NOT NULL,
    expires_at DATETIME(6)    NOT NULL,
    INDEX pubsub_dedupe_idx (expires_at)
) ENGINE = InnoDB;

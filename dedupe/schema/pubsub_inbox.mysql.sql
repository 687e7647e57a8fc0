CREATE TABLE IF NOT EXISTS pubsub_inbox (
    key_hash   BINARY(32)  NOT NULL PRIMARY KEY,
    expires_at DATETIME(6) NOT NULL,
    INDEX pubsub_inbox_idx (expires_at)
) ENGINE = InnoDB;

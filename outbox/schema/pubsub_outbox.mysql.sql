CREATE TABLE IF NOT EXISTS pubsub_outbox (
    id         BIGINT      NOT NULL AUTO_INCREMENT PRIMARY KEY,
    created_at DATETIME(6) NOT NULL,
    format     SMALLINT    NOT NULL,
    envelope   MEDIUMBLOB  NOT NULL,
    body       LONGBLOB    NOT NULL,
    attempts   INT         NOT NULL DEFAULT 0,
    retry_at   DATETIME(6) NOT NULL DEFAULT '1970-01-01',
    last_error TEXT,
    INDEX pubsub_outbox_idx (retry_at, id)
) ENGINE = InnoDB;

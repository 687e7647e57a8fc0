package dedupe

import (
	"context"
	"database/sql"
	"sync"

	"github.com/pubsub/pubsub/internal/wait"
)

// session is a transaction on a connection that can still be examined after the transaction has
// failed. database/sql gives commit and rollback no context, so they are awaited.
type session struct {
	conn   *sql.Conn
	tx     *sql.Tx
	closed sync.Once
}

func openSession(ctx context.Context, db *sql.DB, level sql.IsolationLevel) (*session, error) {
	return wait.Acquire(ctx, func() (*session, error) {
		conn, err := db.Conn(ctx)
		if err != nil {
			return nil, err
		}
		tx, err := conn.BeginTx(ctx, &sql.TxOptions{Isolation: level})
		if err != nil {
			_ = conn.Close()
			return nil, err
		}
		return &session{conn: conn, tx: tx}, nil
	}, func(s *session) { s.close(ctx) })
}

func (s *session) commit(ctx context.Context) error { return wait.Call(ctx, s.tx.Commit) }

// alive rolls back, and reports whether the connection still works.
func (s *session) alive(ctx context.Context) bool {
	return wait.Call(ctx, func() error {
		_ = s.tx.Rollback()
		return s.conn.PingContext(ctx)
	}) == nil
}

// close rolls back what is not committed and returns the connection to the pool.
func (s *session) close(ctx context.Context) {
	s.closed.Do(func() {
		done := make(chan struct{})
		go func() {
			defer close(done)
			_ = s.tx.Rollback()
			_ = s.conn.Close()
		}()
		_ = wait.For(ctx, done)
	})
}

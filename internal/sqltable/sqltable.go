// Package sqltable holds what dedupe and outbox share about a SQL table: its dialect, its
// validated name, and how it is created.
//
// Its calls return when their context ends. database/sql alone does not promise that: commit
// and rollback take no context, and some drivers wait on for a server that has fallen silent.
package sqltable

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"strconv"
	"strings"

	"github.com/pubsub/pubsub/internal/wait"
)

// Dialect is a family of databases.
type Dialect string

// The dialects.
const (
	Postgres Dialect = "postgres"
	MySQL    Dialect = "mysql"
)

// Lower case means the same on every server, quoted or not. 55 leaves room, within
// PostgreSQL's 63 bytes, for the suffix of an index name.
var validName = regexp.MustCompile(`^([a-z_][a-z0-9_]{0,62}\.)?[a-z_][a-z0-9_]{0,54}$`)

// Table is a table whose name is safe to write into a statement.
type Table struct {
	DB      *sql.DB
	Dialect Dialect
	Name    string

	quoted string
	schema string
	macros *strings.Replacer
}

// New checks the options that name a table. An empty name is defaultName. schemas holds
// schema/<defaultName>.<dialect>.sql, which may name one index, <defaultName>_idx.
func New(db *sql.DB, dialect Dialect, name, defaultName string, schemas fs.FS) (*Table, error) {
	name = cmp.Or(name, defaultName)
	switch {
	case db == nil:
		return nil, errors.New("the database is nil")
	case dialect != Postgres && dialect != MySQL:
		return nil, fmt.Errorf("unknown dialect %q: set Dialect to Postgres or MySQL", dialect)
	case !validName.MatchString(name):
		return nil, fmt.Errorf("invalid table name %.130q: use up to 55 lower-case letters, digits and underscores, "+
			"not starting with a digit, optionally after a schema and a dot", name)
	}
	schema, err := fs.ReadFile(schemas, fmt.Sprintf("schema/%s.%s.sql", defaultName, dialect))
	if err != nil {
		return nil, err
	}

	t := &Table{DB: db, Dialect: dialect, Name: name}
	quote := t.Pick(`"`, "`")
	t.quoted = quote + strings.ReplaceAll(name, ".", quote+"."+quote) + quote
	index := quote + name[strings.Index(name, ".")+1:] + "_idx" + quote
	t.schema = strings.NewReplacer(defaultName+"_idx", index, defaultName, t.quoted).Replace(string(schema))
	t.macros = strings.NewReplacer(
		"{table}", t.quoted,
		"{now}", t.Pick("statement_timestamp()", "UTC_TIMESTAMP(6)"),
		"{now+?}", t.Pick("statement_timestamp() + CAST(? AS bigint) * interval '1 microsecond'",
			"UTC_TIMESTAMP(6) + INTERVAL ? MICROSECOND"),
		// A scan would wait for rows that other transactions hold, and MySQL likes to scan small tables.
		"{by key}", t.Pick("", "FORCE INDEX (PRIMARY)"),
		"{by index}", t.Pick("", "FORCE INDEX ("+index+")"),
		// In a DELETE, MariaDB ignores that hint. A join is the one way to make it look up each key.
		"{delete listed}", "DELETE "+t.quoted+" FROM JSON_TABLE(?, '$[*]' COLUMNS (item VARCHAR(64) PATH '$')) AS `listed keys`"+
			" STRAIGHT_JOIN "+t.quoted+" FORCE INDEX (PRIMARY)",
	)
	return t, nil
}

// Pick returns the text for the table's dialect.
func (t *Table) Pick(postgres, mysql string) string {
	if t.Dialect == Postgres {
		return postgres
	}
	return mysql
}

// SQL writes a statement in the table's dialect. Parameters are "?", and these are expanded:
//
//	{table}              the quoted name
//	{now}, {now+?}       the server's clock; the same plus a parameter in microseconds
//	{by key}, {by index} after {table}: use the primary key, or the index
//	{delete listed}      MySQL only: DELETE for each item of a JSON array parameter; ON follows
func (t *Table) SQL(template string) string {
	query := t.macros.Replace(template)
	if t.Dialect != Postgres {
		return query
	}
	var out strings.Builder
	for i, part := range strings.Split(query, "?") {
		if i > 0 {
			out.WriteString("$" + strconv.Itoa(i))
		}
		out.WriteString(part)
	}
	return out.String()
}

// List returns n copies of item with commas between them.
func List(item string, n int) string {
	return strings.TrimSuffix(strings.Repeat(item+",", n), ",")
}

// Schema returns the statements that create the table.
func (t *Table) Schema() string { return t.schema }

// Create creates the table unless it exists. Many processes may call it at once.
func (t *Table) Create(ctx context.Context) error {
	if t.Dialect == MySQL {
		_, err := Exec(ctx, t.DB, t.schema)
		return err
	}
	return t.InTx(ctx, func(tx *sql.Tx) error {
		// IF NOT EXISTS fails when two sessions race, and for an index it locks out writers
		// even when there is nothing to do.
		if _, err := tx.ExecContext(ctx, "SELECT pg_advisory_xact_lock(hashtext($1))", t.quoted); err != nil {
			return err
		}
		var exists bool
		if err := tx.QueryRowContext(ctx, "SELECT to_regclass($1) IS NOT NULL", t.quoted).Scan(&exists); err != nil || exists {
			return err
		}
		_, err := tx.ExecContext(ctx, t.schema)
		return err
	})
}

// InTx runs fn in a transaction and commits if it returns nil. The level is READ COMMITTED,
// at which MySQL locks no gaps and so holds up nobody's inserts. After an error fn may still be
// running, so what it writes must not be read.
func (t *Table) InTx(ctx context.Context, fn func(*sql.Tx) error) error {
	return wait.Call(ctx, func() error {
		tx, err := t.DB.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }()
		if err := fn(tx); err != nil {
			return err
		}
		return tx.Commit()
	})
}

// Querier is a *sql.DB or a *sql.Tx.
type Querier interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// Exec runs a statement and returns the number of rows that it affected.
func Exec(ctx context.Context, q Querier, query string, args ...any) (int, error) {
	return affected(ctx, func() (sql.Result, error) { return q.ExecContext(ctx, query, args...) })
}

func affected(ctx context.Context, exec func() (sql.Result, error)) (int, error) {
	return wait.Acquire(ctx, func() (int, error) {
		result, err := exec()
		if err != nil {
			return 0, err
		}
		n, err := result.RowsAffected()
		return int(n), err
	}, func(int) {})
}

// Select runs a query and returns a T for each row. columns says where in a T they go.
func Select[T any](ctx context.Context, q Querier, columns func(*T) []any, query string, args ...any) ([]T, error) {
	return wait.Acquire(ctx, func() ([]T, error) {
		rows, err := q.QueryContext(ctx, query, args...)
		if err != nil {
			return nil, err
		}
		defer func() { _ = rows.Close() }()
		var all []T
		for rows.Next() {
			var row T
			if err := rows.Scan(columns(&row)...); err != nil {
				return nil, err
			}
			all = append(all, row)
		}
		return all, rows.Err()
	}, func([]T) {})
}

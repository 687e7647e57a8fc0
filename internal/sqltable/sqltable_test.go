package sqltable

import (
	"database/sql"
	"strings"
	"testing"
	"testing/fstest"
)

var schemas = fstest.MapFS{
	"schema/box.postgres.sql": {Data: []byte("CREATE INDEX box_idx ON box")},
	"schema/box.mysql.sql":    {Data: []byte("CREATE INDEX box_idx ON box")},
}

func TestOnlyPlainNamesAreAccepted(t *testing.T) {
	for _, name := range []string{"a b", `a"b`, "a`b", "a;b", "a?", "A", "1a", "a.b.c", ".a", "a.", "é", "a\n", "a\x00", strings.Repeat("a", 56)} {
		if _, err := New(new(sql.DB), Postgres, name, "box", schemas); err == nil || !strings.Contains(err.Error(), "invalid table name") {
			t.Errorf("%q: got %v", name, err)
		}
	}
}

func TestDatabaseAndDialectAreRequired(t *testing.T) {
	if _, err := New(nil, MySQL, "", "box", schemas); err == nil {
		t.Error("a nil database was accepted")
	}
	if _, err := New(new(sql.DB), "", "", "box", schemas); err == nil || !strings.Contains(err.Error(), "set Dialect") {
		t.Errorf("got %v", err)
	}
}

func TestNamesAreQuotedAndParametersNumbered(t *testing.T) {
	for dialect, want := range map[Dialect]string{
		Postgres: `CREATE INDEX "order_idx" ON "box"."order"; "box"."order" ($1,$2)`,
		MySQL:    "CREATE INDEX `order_idx` ON `box`.`order`; `box`.`order` (?,?)",
	} {
		table, err := New(new(sql.DB), dialect, "box.order", "box", schemas)
		if err != nil {
			t.Fatal(err)
		}
		if got := table.Schema() + table.SQL("; {table} ("+List("?", 2)+")"); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

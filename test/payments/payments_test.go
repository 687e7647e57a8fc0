//go:build unix

// Package payments moves money through an outbox, RabbitMQ and an inbox while all of them fail.
package payments

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/samber/lo"

	"github.com/pubsub/pubsub"
	"github.com/pubsub/pubsub/dedupe"
	"github.com/pubsub/pubsub/internal/sqltable"
	"github.com/pubsub/pubsub/outbox"
	"github.com/pubsub/pubsub/pubsubtest"
	"github.com/pubsub/pubsub/test/internal/testdb"
)

const (
	payments = 10_000
	accounts = 200
	patience = 5 * time.Minute
)

type payment struct {
	ID, Account, Amount int
}

// The sender debits an account and adds a message in one transaction, and a consumer credits the
// same account in another table. Four banks do so at once on one broker: each database, with and
// without the inbox.
func TestBalancesAreExactThroughEveryFailureOnlyWithTheInbox(t *testing.T) {
	broker := pubsubtest.NewBroker(t, pubsubtest.BrokerOptions{})
	var banks []*bank
	for _, target := range []testdb.Target{testdb.Postgres, testdb.MariaDBFlags} {
		banks = append(banks, newBank(t, broker, target, true), newBank(t, broker, target, false))
	}
	each := func(do func(*bank) error) {
		t.Helper()
		errs := make([]error, len(banks))
		var wg sync.WaitGroup
		for i, b := range banks {
			wg.Go(func() {
				if err := do(b); err != nil {
					errs[i] = fmt.Errorf("%s: %w", b.name, err)
				}
			})
		}
		wg.Wait()
		check(t, errors.Join(errs...))
	}

	// Each fault gets a share of the payments, and strikes once a part of that has arrived.
	faults := []func(*bank) error{
		(*bank).killConsumers, (*bank).killRelays, (*bank).cutBroker, (*bank).cutDatabase,
		nil, // the broker
		(*bank).killRelayBeforeItDeletes, (*bank).cutBroker, (*bank).killConsumers, (*bank).cutDatabase, (*bank).killRelays,
	}
	share, began := payments/len(faults), time.Now()
	for round, fault := range faults {
		first := round * share
		t.Logf("%v: round %d", time.Since(began).Round(time.Second), round+1)
		each(func(b *bank) error {
			if err := b.send(first, first+share/2); err != nil {
				return err
			}
			sent := make(chan error, 1)
			go func() { sent <- b.send(first+share/2, first+share) }()
			err := b.awaitCredits(first + share/10)
			if err == nil && fault != nil {
				err = fault(b)
			}
			return errors.Join(err, <-sent)
		})
		if fault == nil {
			check(t, broker.Kill())
			check(t, broker.Start(t.Context()))
		}
	}
	each((*bank).awaitQuiet)

	for _, b := range banks {
		t.Run(b.name, b.audit)
	}
}

// bank is one database's tables, one queue, and the processes between them.
type bank struct {
	name   string
	ctx    context.Context
	config config
	db     *sql.DB
	box    *outbox.Outbox
	broker *pubsubtest.Broker

	brokerLink, databaseLink *pubsubtest.Proxy
	relays, consumers        []*process
	sending                  sync.Mutex // two transfers at once could deadlock on their accounts
}

func newBank(t *testing.T, broker *pubsubtest.Broker, target testdb.Target, inbox bool) *bank {
	b := &bank{name: target.Name + "/without inbox", ctx: t.Context(), db: target.Open(t), broker: broker}
	if inbox {
		b.name = target.Name + "/with inbox"
	}
	b.config = config{Name: testdb.Name(), Driver: target.Driver, Dialect: target.Dialect, Inbox: inbox}
	b.databaseLink, b.config.DSN = target.Proxied(t)
	b.brokerLink = pubsubtest.NewProxy(t, broker.URI())
	b.config.URI = b.brokerLink.URI()

	var err error
	b.box, err = outbox.New(b.db, b.config.outbox())
	check(t, err)
	check(t, b.box.CreateTable(b.ctx))
	in, err := dedupe.NewInbox(b.db, b.config.inbox())
	check(t, err)
	check(t, in.CreateTable(b.ctx))
	var zeroes []string
	for account := range accounts {
		zeroes = append(zeroes, fmt.Sprintf("(%d, 0, 0)", account))
	}
	for _, table := range []string{"_debits", "_credits"} {
		for _, statement := range []string{
			"CREATE TABLE " + b.config.Name + table + " (account int PRIMARY KEY, balance bigint, entries int)",
			"INSERT INTO " + b.config.Name + table + " VALUES " + strings.Join(zeroes, ","),
		} {
			_, err := b.db.ExecContext(b.ctx, statement)
			check(t, err)
		}
	}
	for range 2 {
		b.consumers = append(b.consumers, startProcess(t, "consumer", b.config))
		b.relays = append(b.relays, startProcess(t, "relay", b.config))
	}
	return b
}

func nth(id int) payment {
	r := rand.New(rand.NewPCG(uint64(id), 1))
	return payment{ID: id, Account: r.IntN(accounts), Amount: 1 + r.IntN(100_000)}
}

// send commits the payments from first to before end. Beside each transaction another rolls
// back, whose money must never arrive.
func (b *bank) send(first, end int) error {
	const perTransaction = 25
	for id := first; id < end; id += perTransaction {
		if err := b.transfer(id, id+perTransaction, (*sql.Tx).Commit); err != nil {
			return err
		}
		if err := b.transfer(payments+id, payments+id+1, (*sql.Tx).Rollback); err != nil {
			return err
		}
	}
	return nil
}

func (b *bank) transfer(first, end int, finish func(*sql.Tx) error) error {
	b.sending.Lock()
	defer b.sending.Unlock()
	tx, err := b.db.BeginTx(b.ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	var msgs []pubsub.Message
	var paid []payment
	for id := first; id < end; id++ {
		p := nth(id)
		paid = append(paid, p)
		msg := pubsub.Message{RoutingKey: b.config.Name}
		if msg.Body, err = json.Marshal(p); err != nil {
			return err
		}
		msgs = append(msgs, msg)
	}
	if err := b.debit(tx, paid); err != nil {
		return err
	}
	if err := b.box.Add(b.ctx, tx, msgs...); err != nil {
		return err
	}
	return finish(tx)
}

// debit books many payments in one statement.
func (b *bank) debit(tx *sql.Tx, paid []payment) error {
	var entries, amounts, touched []string
	for account, own := range lo.GroupBy(paid, func(p payment) int { return p.Account }) {
		entries = append(entries, fmt.Sprintf("WHEN %d THEN %d", account, len(own)))
		amounts = append(amounts, fmt.Sprintf("WHEN %d THEN %d", account, lo.SumBy(own, func(p payment) int { return p.Amount })))
		touched = append(touched, fmt.Sprint(account))
	}
	_, err := tx.ExecContext(b.ctx, fmt.Sprintf(
		"UPDATE %s_debits SET entries = entries + CASE account %s END, balance = balance + CASE account %s END WHERE account IN (%s)",
		b.config.Name, strings.Join(entries, " "), strings.Join(amounts, " "), strings.Join(touched, ",")))
	return err
}

func (b *bank) killConsumers() error { return restart(b.consumers...) }
func (b *bank) killRelays() error    { return restart(b.relays...) }

func (b *bank) cutBroker() error {
	b.brokerLink.Cut()
	return nil
}

func (b *bank) cutDatabase() error {
	b.databaseLink.Cut()
	return nil
}

// killRelayBeforeItDeletes aims at the moment that the other faults hit only by chance: the broker
// has a batch, and the outbox still has it too.
func (b *bank) killRelayBeforeItDeletes() error {
	for _, p := range b.relays {
		p.kill()
	}
	// With no relay at work, these stay for the doomed one.
	if err := b.transfer(2*payments, 2*payments+extraPayments, (*sql.Tx).Commit); err != nil {
		return err
	}
	if err := b.relays[0].runToItsDeath(b.ctx, "doomed relay"); err != nil {
		return err
	}
	return restart(b.relays...)
}

// extraPayments are sent, on top of the rest, for killRelayBeforeItDeletes.
const extraPayments = 10

func (b *bank) await(what string, holds func() (bool, error)) error {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		for _, p := range slices.Concat(b.relays, b.consumers) {
			if err := p.died(); err != nil {
				return err
			}
		}
		if ok, err := holds(); ok || err != nil {
			return err
		}
	}
	return fmt.Errorf("gave up waiting until %s", what)
}

func (b *bank) awaitCredits(n int) error {
	return b.await(fmt.Sprint(n, " payments have arrived"), func() (bool, error) {
		var entries int
		err := b.db.QueryRowContext(b.ctx, "SELECT SUM(entries) FROM "+b.config.Name+"_credits").Scan(&entries)
		return entries >= n, err
	})
}

// awaitQuiet waits until no message is left anywhere, so that a late duplicate cannot escape the audit.
func (b *bank) awaitQuiet() error {
	err := b.await("the outbox is empty", func() (bool, error) {
		backlog, err := b.box.Backlog(b.ctx)
		return backlog.Messages == 0, err
	})
	if err == nil {
		err = b.awaitCredits(payments + extraPayments)
	}
	if err != nil {
		return err
	}
	emptyLooks := 0 // a message that moves between two queues can slip past one look
	return b.await("the queues are empty", func() (bool, error) {
		queues, err := b.broker.Queues(b.ctx)
		emptyLooks++
		for _, queue := range queues {
			if !strings.HasPrefix(queue, b.config.Name) {
				continue
			}
			info, err := b.broker.Queue(b.ctx, queue)
			if err != nil {
				return false, err
			}
			if info.Ready+info.Unacked > 0 {
				emptyLooks = 0
			}
		}
		return emptyLooks >= 2, err
	})
}

func (b *bank) audit(t *testing.T) {
	type entry struct{ balance, entries int }
	want := make([]entry, accounts)
	for _, span := range [][2]int{{0, payments}, {2 * payments, 2*payments + extraPayments}} {
		for id := span[0]; id < span[1]; id++ {
			p := nth(id)
			want[p.Account].balance += p.Amount
			want[p.Account].entries++
		}
	}
	read := func(table string) []entry {
		all, err := sqltable.Select(t.Context(), b.db, func(e *entry) []any { return []any{&e.balance, &e.entries} },
			"SELECT balance, entries FROM "+b.config.Name+table+" ORDER BY account")
		check(t, err)
		return all
	}
	if !slices.Equal(read("_debits"), want) {
		t.Fatal("the debits are wrong")
	}
	wrong, duplicates := 0, 0
	for account, got := range read("_credits") {
		if got.entries < want[account].entries || got.balance < want[account].balance {
			t.Errorf("account %d lost money: %+v, want %+v", account, got, want[account])
		}
		if got != want[account] {
			wrong++
			duplicates += got.entries - want[account].entries
		}
	}
	t.Logf("%d payments were credited twice, and %d of %d balances are wrong", duplicates, wrong, accounts)
	if b.config.Inbox && wrong > 0 {
		t.Error("the inbox let duplicates through")
	}
	if !b.config.Inbox && duplicates < extraPayments {
		t.Error("the faults caused too few duplicates to show what the inbox prevents")
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

package pipeline

import (
	"fmt"
	"hash/maphash"
	"maps"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pubsub/pubsub/internal/errs"
	"github.com/pubsub/pubsub/internal/message"
	"github.com/pubsub/pubsub/internal/wait"
)

var errNacked = fmt.Errorf("%w: a queue is full (x-overflow is reject-publish) or unavailable", errs.ErrRefused)

// settle acts on the broker's answer to a flying item, and reports whether
// there was one. It needs mu.
func (p *Pipeline) settle(it *Item, done *results) bool {
	if it.confirm == nil || !wait.Closed(it.confirm.Done()) {
		return false
	}
	ch, acked := p.channel, it.confirm.Acked()
	if !acked && ch.IsClosed() {
		return false // the driver's answer to everything on a closed channel
	}
	// A return comes before its confirm, so it is there by now.
	for len(ch.returns) > 0 {
		p.match(<-ch.returns)
	}
	ch.trust.answered(it)
	ch.owedSince = time.Time{}
	if !ch.confirmed {
		ch.confirmed = true
		ch.link.MarkUseful()
	}
	switch {
	case !acked:
		if ch.nackedAt.IsZero() {
			ch.nackedAt = time.Now()
		}
		p.fail(it, errNacked, done)
	case it.returned == nil:
		p.finish(it, nil, done)
	case it.Route != nil && !it.repaired && !it.finished:
		it.Route.Broken()
		it.repaired = true
		p.unfly(it)
		p.queued.PushBack(&it.node, it)
	default:
		cure := "bind a queue, or set AllowUnroutable"
		if it.Exchange == amqp.DefaultExchange {
			cure = "the default exchange takes a queue's name as the key: declare that queue, or set ProducerOptions.Exchange"
		}
		p.fail(it, fmt.Errorf("%w: %s (the broker said %q)", errs.ErrUnroutable, cure, it.returned.Reason), done)
	}
	return true
}

// match finds the message that a return is about. Returns carry no sequence
// number, and ids can repeat, so it is the oldest message that looks the same.
func (p *Pipeline) match(r amqp.Return) {
	var first *Item
	var returned uint64
	for it := range p.flying.All() {
		if it.returned != nil || it.Msg.MessageId != r.MessageId || it.bodyLen != len(r.Body) ||
			it.Key != r.RoutingKey || it.Exchange != r.Exchange {
			continue
		}
		if first == nil {
			first = it
		}
		if it.UniqueID {
			break
		}
		if returned == 0 {
			returned = fingerprint(&amqp.Publishing{
				Headers: r.Headers, ContentType: r.ContentType, ContentEncoding: r.ContentEncoding, Priority: r.Priority,
				CorrelationId: r.CorrelationId, ReplyTo: r.ReplyTo, Type: r.Type, AppId: r.AppId, Body: r.Body,
			})
		}
		if it.fingerprint() == returned {
			first = it
			break
		}
	}
	if first != nil {
		first.returned = &amqp.Error{Code: int(r.ReplyCode), Reason: r.ReplyText}
	}
}

var seed = maphash.MakeSeed()

func (it *Item) fingerprint() uint64 {
	if it.print == 0 {
		it.print = fingerprint(&it.Msg)
	}
	return it.print
}

// fingerprint stands for a message's content. It is never 0.
func fingerprint(p *amqp.Publishing) uint64 {
	headers := p.Headers
	if _, has := headers["BCC"]; has { // the broker may have taken it out
		headers = maps.Clone(headers)
		delete(headers, "BCC")
	}
	var h maphash.Hash
	h.SetSeed(seed)
	_, _ = h.Write(message.AppendCanonical(nil, headers))
	maphash.WriteComparable(&h, [...]string{p.ContentType, p.ContentEncoding, p.CorrelationId, p.ReplyTo, p.Type, p.AppId})
	_ = h.WriteByte(p.Priority)
	_, _ = h.Write(p.Body)
	return h.Sum64() | 1
}

package main

import (
	"cmp"
	"errors"
	"flag"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"
	"github.com/samber/mo"

	"github.com/pubsub/pubsub/deadletter"
)

// call is a parsed command line.
type call struct {
	command  command
	argument string // the queue, or the file

	uri                    string
	timeout                time.Duration
	filter                 deadletter.Filter
	limit                  int
	rate                   float64
	json, all, dryRun, yes bool
	queue                  string
	reroute                bool
	exchange, routingKey   mo.Option[string]
}

// option is a flag. It has a value unless on is set.
type option struct {
	name, value, help string
	set               func(c *call, text string) error
	on                func(c *call) *bool
}

var options = []option{
	{name: "id", value: "ID", help: "only this message id; can be repeated", set: func(c *call, text string) error {
		c.filter.IDs = append(c.filter.IDs, text)
		return notEmpty(text)
	}},
	{name: "cause", value: "TEXT", help: "only causes that contain TEXT, in either case", set: once(func(c *call) *string { return &c.filter.Cause })},
	{name: "key", value: "KEY", help: "only this routing key; * is one word, # any number", set: once(func(c *call) *string { return &c.filter.Key })},
	{name: "older-than", value: "AGE", help: "only those that died over AGE ago: 90s, 15m, 2h, 3d", set: age(func(c *call) *time.Duration { return &c.filter.OlderThan })},
	{name: "newer-than", value: "AGE", help: "only those that died within the last AGE", set: age(func(c *call) *time.Duration { return &c.filter.NewerThan })},
	{name: "limit", value: "N", help: "only the first N of them", set: func(c *call, text string) (err error) {
		c.limit, err = strconv.Atoi(text)
		return lo.Validate(err == nil && c.limit > 0, "it must be a whole number from 1")
	}},
	{name: "rate", value: "N", help: "at most N messages a second; can be a fraction", set: func(c *call, text string) (err error) {
		c.rate, err = strconv.ParseFloat(text, 64)
		return lo.Validate(err == nil && c.rate > 0 && !math.IsInf(c.rate, 0), "it must be a number above 0")
	}},
	{name: "all", help: "show every row and cause in full, as in a pipe", on: func(c *call) *bool { return &c.all }},
	{name: "json", help: "print JSON", on: func(c *call) *bool { return &c.json }},
	{name: "dry-run", help: "only say what would be done", on: func(c *call) *bool { return &c.dryRun }},
	{name: "yes", help: "do not ask", on: func(c *call) *bool { return &c.yes }},
	{name: "queue", value: "QUEUE", help: "send every line to this queue alone", set: once(func(c *call) *string { return &c.queue })},
	{name: "reroute", help: "send dead letters through their exchange, to all its queues", on: func(c *call) *bool { return &c.reroute }},
	{name: "exchange", value: "NAME", help: "send every line through this exchange", set: func(c *call, text string) error {
		c.exchange = mo.Some(text)
		return nil
	}},
	{name: "routing-key", value: "KEY", help: "send every line through its exchange with this key", set: func(c *call, text string) error {
		c.routingKey = mo.Some(text)
		return nil
	}},
	{name: "uri", value: "URI", help: "the broker; default $PUBSUB_URI", set: once(func(c *call) *string { return &c.uri })},
	{name: "timeout", value: "AGE", help: "give up after this long; default never", set: age(func(c *call) *time.Duration { return &c.timeout })},
}

// notEmpty keeps an unset shell variable from turning a filter off.
func notEmpty(text string) error { return lo.Validate(text != "", "it is empty") }

func once(field func(*call) *string) func(*call, string) error {
	return func(c *call, text string) error {
		if *field(c) != "" {
			return errors.New("it can be given only once")
		}
		*field(c) = text
		return notEmpty(text)
	}
}

func age(field func(*call) *time.Duration) func(*call, string) error {
	return func(c *call, text string) error {
		const day = 24
		days, inDays := strings.CutSuffix(text, "d")
		d, err := time.ParseDuration(lo.Ternary(inDays, days+"h", text))
		if _, notNumber := strconv.ParseFloat(days, 64); inDays {
			d = lo.Ternary(notNumber == nil && d <= math.MaxInt64/day, d*day, 0)
		}
		*field(c) = d
		return lo.Validate(err == nil && d > 0, "it must be a time such as 90s, 15m, 2h or 3d")
	}
}

// parse reads a command line, with flags anywhere. It returns a call also beside
// an error, which is flag.ErrHelp if help was asked for. Its errors never quote a
// flag's value, since that may be a misplaced password.
func parse(args []string) (*call, error) {
	c := &call{}
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	var wantsHelp bool
	var failure error
	flags.BoolVar(&wantsHelp, "help", false, "")
	flags.BoolVar(&wantsHelp, "h", false, "")
	for _, o := range options {
		if o.on != nil {
			flags.BoolVar(o.on(c), o.name, false, "")
			continue
		}
		flags.Func(o.name, "", func(text string) error {
			// Otherwise "--cause $UNSET --dry-run" would take the flag for the value.
			if name, dashed := strings.CutPrefix(text, "--"); dashed && flags.Lookup(name) != nil && slices.Contains(args, text) {
				failure = cmp.Or(failure, usageError("--%s needs a value", o.name))
			} else if err := o.set(c, text); err != nil {
				failure = cmp.Or(failure, usageError("--%s: %w", o.name, err))
			}
			return nil
		})
	}
	words, err := splitWords(flags, args)
	if len(words) > 0 && words[0] == "help" {
		words, wantsHelp = words[1:], true
	}
	c.command, words = findCommand(words)
	if wantsHelp || len(args) == 0 {
		return c, flag.ErrHelp
	}
	if slices.ContainsFunc(append([]string{c.queue, c.exchange.OrEmpty(), c.routingKey.OrEmpty()}, words...), misplacedURI.MatchString) {
		return c, usageError("the broker's address goes after --uri, or into PUBSUB_URI")
	}
	if err = cmp.Or(err, failure, c.takeArgument(words)); err != nil {
		return c, err
	}
	flags.Visit(func(f *flag.Flag) {
		if !c.command.takes(f.Name) {
			err = usageError("%s has no --%s", c.command.name, f.Name)
		}
	})
	return c, err
}

// misplacedURI finds the broker's address, and all that follows it, where it does
// not belong and an error would repeat it.
var misplacedURI = regexp.MustCompile(`(?is)amqps?://.*`)

// splitWords parses the flags, and returns the words between them.
func splitWords(flags *flag.FlagSet, args []string) (words []string, err error) {
	for len(args) > 0 {
		if err := flags.Parse(args); err != nil {
			text := strings.NewReplacer("flag provided but not defined: -", "unknown flag --", "flag needs an argument: -", "a value is missing for --")
			return words, usageError("%s", text.Replace(misplacedURI.ReplaceAllString(err.Error(), "(a URI)")))
		}
		rest := flags.Args()
		if read := len(args) - len(rest); len(rest) == 0 || read > 0 && args[read-1] == "--" {
			return append(words, rest...), nil
		}
		words, args = append(words, rest[0]), rest[1:]
	}
	return words, nil
}

func findCommand(words []string) (found command, rest []string) {
	for _, c := range commands {
		if name := strings.Fields(c.name); len(words) >= len(name) && slices.Equal(words[:len(name)], name) {
			return c, words[len(name):]
		}
	}
	return command{}, words
}

func (c *call) takeArgument(words []string) error {
	switch {
	case c.command.name == "":
		names := strings.Join(lo.Map(commands, func(c command, _ int) string { return c.name }), ", ")
		return usageError("%q is not a command; there are: %s", strings.Join(lo.Slice(words, 0, 2), " "), names)
	case len(words) > 1:
		return usageError("%s takes one %s, and got %d", c.command.name, strings.Trim(c.command.argument, "[]"), len(words))
	case c.command.argument == "QUEUE" && lo.FirstOrEmpty(words) == "":
		return usageError("%s needs the name of a queue", c.command.name)
	}
	c.argument = lo.FirstOrEmpty(words)
	return nil
}

package main

import (
	"bytes"
	"fmt"
	"html"

	"github.com/samber/lo"
)

// The chart brings its own background, so that it reads the same on any page.
const (
	chartWidth = 900
	margin     = 20
	rowHeight  = 19
	barHeight  = 13

	paper, ink, faintInk = "#ffffff", "#1f2328", "#59636e"
	ownColor, peerColor  = "#0969da", "#9aa4af"
)

// panel is a column of bars.
type panel struct {
	x, width float64
	metric   metric
	unit     string
}

type canvas struct{ bytes.Buffer }

func (c *canvas) text(x, y float64, color, attributes, s string) {
	fmt.Fprintf(c, `<text x="%.1f" y="%.1f" fill="%s" %s>%s</text>`+"\n", x, y, color, attributes, html.EscapeString(s))
}

// bars draws a panel from y down, to the scale of its longest line.
func (c *canvas) bars(p panel, y float64, lines []line) {
	scale := p.width / lo.Max(lo.Map(lines, func(l line, _ int) float64 { return l.spread(p.metric).high }))
	for _, l := range lines {
		y += rowHeight
		s := l.spread(p.metric)
		fmt.Fprintf(c, `<rect x="%.1f" y="%.1f" width="%.1f" height="%d" rx="2" fill="%s"/>`+"\n",
			p.x, y-barHeight+2, max(s.median*scale, 1), barHeight, lo.Ternary(l.library == ours, ownColor, peerColor))
		fmt.Fprintf(c, `<path d="M%.1f %.1fH%.1f" stroke="%s"/>`+"\n", p.x+s.low*scale, y-4.5, p.x+s.high*scale, ink)
		c.text(p.x+s.high*scale+6, y, ink, "", number(s.median)+p.unit)
	}
}

// charted returns all of this library's lines, and each peer's best.
func (res result) charted() []line {
	return lo.Filter(res.lines, func(l line, _ int) bool {
		best, _ := res.best(res.headline(), l.library)
		return l.err == nil && (l.library == ours || best.String() == l.String())
	})
}

func chart(results []result) []byte {
	speed, cost := panel{290, 280, rate, "/s"}, panel{670, 140, cpu, " µs"}
	var body canvas
	y := float64(margin + 10)
	body.text(speed.x, y, faintInk, "", "Messages a second (longer is better)")
	body.text(cost.x, y, faintInk, "", "CPU a message (shorter is better)")
	for _, res := range results {
		lines, first, title := res.charted(), speed, res.title
		if len(lines) == 0 {
			continue
		}
		if res.paced {
			first.metric, first.unit, title = p50, " µs", title+": median latency (shorter is better)"
		}
		y += rowHeight + 10
		body.text(margin, y, ink, `font-weight="bold" font-size="13"`, title)
		body.bars(first, y, lines)
		body.bars(cost, y, lines)
		for _, l := range lines {
			y += rowHeight
			body.text(speed.x-8, y, lo.Ternary(l.library == ours, ownColor, faintInk), `text-anchor="end"`, l.String())
		}
	}
	y += rowHeight + 10
	body.text(margin, y, faintInk, "", "Bars are medians, and lines run from the lowest round to the highest. Each group has its own scale.")
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%.0[2]f" viewBox="0 0 %[1]d %.0[2]f" `+
		`role="img" font-family="system-ui, sans-serif" font-size="12">
<title>Speed and client CPU time of pubsub and its peers</title>
<rect width="100%%" height="100%%" rx="8" fill="%s"/>
%s</svg>
`, chartWidth, y+margin, paper, body.Bytes())
}

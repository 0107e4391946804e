package bench

import (
	"fmt"
	"html"
	"strings"
)

// Chart draws a bar for each name's median, with a line from its 10th to its 90th percentile, as SVG.
func Chart(title string, names []string, times []Samples) []byte {
	const left, width, top, rowHeight = 150.0, 440.0, 44, 32
	var (
		longest float64
		svg     strings.Builder
	)
	for _, samples := range times {
		longest = max(longest, samples.Quantile(0.9))
	}
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="680" height="%d" font-family="sans-serif" font-size="14">`+"\n", top+rowHeight*len(names)+8)
	fmt.Fprintf(&svg, `<rect width="100%%" height="100%%" fill="white"/><text x="12" y="26" font-weight="bold">%s</text>`+"\n", html.EscapeString(title))
	for i, name := range names {
		y, x := top+rowHeight*i, func(q float64) float64 { return width * times[i].Quantile(q) / longest }
		fmt.Fprintf(&svg, `<g transform="translate(%.0f %d)"><text x="-10" y="16" text-anchor="end">%s</text><rect width="%.1f" height="22" fill="#3b7dd8"/>`,
			left, y, html.EscapeString(name), x(0.5))
		fmt.Fprintf(&svg, `<path d="M%.1f 11H%.1f" stroke="black"/><text x="%.1f" y="16">%s ms</text></g>`+"\n", x(0.1), x(0.9), x(0.9)+8, times[i].Median())
	}
	return []byte(svg.String() + "</svg>\n")
}

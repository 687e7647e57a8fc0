//go:build !linux && !darwin

package main

// terminalWidth returns the columns of standard output, or 0 if they are unknown.
func terminalWidth() int { return 0 }

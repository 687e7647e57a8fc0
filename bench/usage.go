package main

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// usage is what a piece of work cost.
type usage struct {
	elapsed, cpu, brokerCPU time.Duration
	allocations             uint64
}

func usageOf(brokerPID int, work func()) usage {
	allocated, broker, own, start := allocations(), processCPU(brokerPID), ownCPU(), time.Now()
	work()
	return usage{
		elapsed: time.Since(start), cpu: ownCPU() - own,
		brokerCPU: processCPU(brokerPID) - broker, allocations: allocations() - allocated,
	}
}

func allocations() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.Mallocs
}

func ownCPU() time.Duration {
	var u unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &u) // fails only on bad arguments
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}

// processCPU returns another process's CPU time, or 0 if that is not to be had.
// It reads the clock of clock_getcpuclockid(3), since /proc counts in 10 ms steps.
func processCPU(pid int) time.Duration {
	var t unix.Timespec
	if runtime.GOOS != "linux" || unix.ClockGettime(int32(^pid<<3|2), &t) != nil {
		return 0
	}
	return time.Duration(t.Nano())
}

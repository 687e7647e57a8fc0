package main

import (
	"bytes"
	"errors"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"

	"github.com/google/pprof/profile"
)

// profiler adds up the profiles of timed sections. Its zero value records nothing.
type profiler struct {
	cpuPath, memPath string
	running          bytes.Buffer
	cpu, mem         []*profile.Profile
}

func newProfiler(cpuPath, memPath string) *profiler {
	if memPath != "" {
		runtime.MemProfileRate = 16 << 10
	}
	return &profiler{cpuPath: cpuPath, memPath: memPath}
}

func (p *profiler) start() error {
	if err := p.addAllocations(-1); err != nil || p.cpuPath == "" {
		return err
	}
	return pprof.StartCPUProfile(&p.running)
}

func (p *profiler) stop() error {
	if p.cpuPath != "" {
		pprof.StopCPUProfile()
		section, err := profile.Parse(&p.running)
		if err != nil {
			return err
		}
		p.cpu = append(p.cpu, section)
	}
	return p.addAllocations(1)
}

var profiling = regexp.MustCompile(`pprof`)

// addAllocations adds or subtracts all that has been allocated so far.
func (p *profiler) addAllocations(sign float64) error {
	if p.memPath == "" {
		return nil
	}
	runtime.GC() // the profile is as of the last collection
	var buf bytes.Buffer
	if err := pprof.Lookup("allocs").WriteTo(&buf, 0); err != nil {
		return err
	}
	total, err := profile.Parse(&buf)
	if err != nil {
		return err
	}
	total.FilterSamplesByName(nil, profiling, nil, nil)
	total.Scale(sign)
	total, err = profile.Merge(append(p.mem, total))
	p.mem = []*profile.Profile{total}
	return err
}

func (p *profiler) save() error {
	return errors.Join(saveProfile(p.cpuPath, p.cpu), saveProfile(p.memPath, p.mem))
}

func saveProfile(path string, sections []*profile.Profile) error {
	if path == "" {
		return nil
	}
	merged, err := profile.Merge(sections)
	if err != nil {
		return err
	}
	var buf bytes.Buffer
	if err := merged.Write(&buf); err != nil {
		return err
	}
	return os.WriteFile(path, buf.Bytes(), 0o644)
}

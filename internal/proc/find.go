package proc

import (
	"os"
	"path/filepath"
	"slices"
)

// Tools returns the folder .tools/name in the working directory and in each one above it, nearest first.
func Tools(name string) []string {
	dir, err := os.Getwd()
	if err != nil {
		return nil
	}
	var found []string
	for {
		found = append(found, filepath.Join(dir, ".tools", name))
		parent := filepath.Dir(dir)
		if parent == dir {
			return found
		}
		dir = parent
	}
}

// Path returns the folders of the PATH variable.
func Path() []string { return filepath.SplitList(os.Getenv("PATH")) }

// Glob returns the paths that match the patterns, pattern by pattern, the last in sort order (the newest) first.
func Glob(patterns ...string) []string {
	var all []string
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern) // patterns are constants
		slices.Reverse(matches)
		all = append(all, matches...)
	}
	return all
}

// Find returns the absolute paths of the executables at any of the relative paths under any of the roots, in the order
// of roots. Links stay as they are, since some programs act on the name that they are called by.
func Find(roots []string, paths ...string) []string {
	var found []string
	for _, root := range roots {
		root, err := filepath.Abs(root)
		if err != nil {
			continue
		}
		for _, path := range paths {
			file := filepath.Join(root, path)
			if info, err := os.Stat(file); err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
				found = append(found, file)
			}
		}
	}
	return found
}

// Homes returns the folder that each file is really in, links followed.
func Homes(files []string) []string {
	var dirs []string
	for _, file := range files {
		if target, err := filepath.EvalSymlinks(file); err == nil {
			dirs = append(dirs, filepath.Dir(target))
		}
	}
	return dirs
}

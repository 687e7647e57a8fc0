//go:build !unix

package proc

import (
	"errors"
	"fmt"
	"syscall"
)

var errUnsupported = fmt.Errorf("throwaway servers need a Unix system such as Linux, macOS or WSL: %w", errors.ErrUnsupported)

func groupAttr(int, *User) *syscall.SysProcAttr { return nil }

//go:build unix

package proc

import "syscall"

var errUnsupported error

// groupAttr puts a child in the process group pgid, or in a new one if pgid is 0.
func groupAttr(pgid int, user *User) *syscall.SysProcAttr {
	attr := &syscall.SysProcAttr{Setpgid: true, Pgid: pgid}
	if user != nil {
		attr.Credential = &syscall.Credential{Uid: user.UID, Gid: user.GID}
	}
	return attr
}

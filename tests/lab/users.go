package lab

import (
	"fmt"
	"os/exec"
	"sync"
)

// Group is the gid of gpu-shared, after AddUsers.
const Group = 4000

// UIDs are the users that AddUsers makes. All but mallory are in the group gpu-shared, and alice and bob are in vision too.
var UIDs = map[string]uint32{"alice": 4001, "bob": 4002, "carol": 4003, "mallory": 4004}

var addUsers = sync.OnceValue(func() error {
	script := fmt.Sprintf("sed -i /^gpu-shared:/d /etc/group; echo gpu-shared:x:%d:alice,bob,carol >>/etc/group", Group)
	script += "; sed -i /^vision:/d /etc/group; echo vision:x:4010:alice,bob >>/etc/group"
	for name, uid := range UIDs {
		script += fmt.Sprintf("; sed -i /^%s:/d /etc/passwd /etc/group; echo %[1]s:x:%d:%[2]d::/:/bin/sh >>/etc/passwd; echo %[1]s:x:%[2]d: >>/etc/group", name, uid)
	}
	return exec.Command("sh", "-ec", script).Run()
})

// AddUsers writes to the sandbox's own /etc.
func AddUsers(t TB) {
	t.Helper()
	NeedSandbox(t)
	Check(t, addUsers())
}

// As makes a command run as root or as one of UIDs.
func As(user string, cmd *exec.Cmd) *exec.Cmd {
	switch user {
	case "root":
		return cmd
	case "mallory":
		return AsUser(cmd, UIDs[user])
	}
	return AsUser(cmd, UIDs[user], Group)
}

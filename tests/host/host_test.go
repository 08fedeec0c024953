package host

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestProgramsWithNoWrapperAreBookedAsTheirUsers(t *testing.T) {
	m := newMachine(t, "t4", "[quota]\nmemory = '4Gi'\n[quota.user.root]\nmemory = 'unlimited'\n[defaults]\nmemory = '1Gi'\nwait = 'forever'\n[outsiders]\naction = 'kill'")
	service := m.under("root", "memory=6Gi", `exec "$0"`).Context(0)
	alice := m.start("alice").Context(0)
	if info := alice.MemInfo(); info.Total < 14*GiB || info.Free > 4*GiB || info.Free < 3*GiB {
		t.Errorf("alice is told %+v, want the card's total and what her quota leaves", info)
	}
	alice.Alloc(3 * GiB)
	alice.Refused(1 * GiB)
	lab.AwaitHas(t, alice.Stderr, "quota")
	// She is not in the group, and is not believed.
	mallory := m.start("mallory", "USER=bob", "GPU_SHARED_USER=bob").Context(0)
	mallory.Alloc(3 * GiB)
	m.start("mallory").Context(0).Refused(1 * GiB)
	bob := m.start("bob").Context(0)
	bob.Refused(3 * GiB)
	bob.Fill()
	service.Fill()
	m.checkShares("exec root", "process alice", "process mallory", "process mallory", "process bob")
	lab.CheckHas(t, lab.Output(t, m.CLI("status")), "(auto)", "probe")

	lab.Output(t, plain("mallory", m.CLI("stop", fmt.Sprint(mallory.PID()))))
	m.AwaitShares(4)
	if records := m.History(); len(records) != 1 || records[0].User != "mallory" || records[0].Peak < 3*GiB || records[0].ByteSeconds == 0 {
		t.Errorf("the history has %+v", records)
	}
	m.CheckKills()
	if events := m.Events(client.EventOutsider); len(events) > 0 {
		t.Errorf("%s", events[0].Message)
	}

	service.Close()
	around := probe.Launch(t, plain("carol", m.Command(m.probe(), "driver "+m.Driver("libcuda.so.1"), "context 0", "wait")))
	around.Wait()
	lab.CheckHas(t, around.Stderr(), "killed", "went around")
}

func TestOnlyCUDAGetsAShareAndNVMLShowsTheWholeNode(t *testing.T) {
	m := newMachine(t, "t4,t4", "")
	if maps := lab.Output(t, plain("alice", m.Command("cat", "/proc/self/maps"))); strings.Contains(maps, "gpu-shared") {
		t.Errorf("a program that uses no CUDA has loaded:\n%s", maps)
	}
	p := m.start("alice", "CUDA_VISIBLE_DEVICES=1")
	p.Context(0).Alloc(2 * GiB)
	if s := m.checkShares("process alice").Shares[0]; len(s.GPUs) != 1 || s.GPUs[0].UUID != p.UUIDs()[0] {
		t.Errorf("its share has %v", s.GPUs)
	}
	smi := func(env ...string) string {
		return lab.Output(t, plain("bob", m.Command(m.Sim.Root()+"/usr/bin/nvidia-smi", "--query-gpu=memory.total,memory.used", "--format=csv"), env...))
	}
	if ours, bare := smi(), smi("LD_LIBRARY_PATH="+m.Sim.LibraryDir()); ours != bare {
		t.Errorf("nvidia-smi shows\n%s\nand on the bare driver\n%s", ours, bare)
	}
	lab.Output(t, plain("bob", m.Command(m.probe(), "count")))
	p.Close()
	m.AwaitEmpty()
	if records := m.History(); len(records) != 1 {
		t.Errorf("the history has %+v, want only the program that used memory", records)
	}
}

func TestExecHoldsWhateverTheCommandDoesToItsEnvironment(t *testing.T) {
	m := newMachine(t, "t4,t4,t4", "[parking]\nhost-memory = '8Gi'")
	card := m.Status().GPUs[2].UUID
	for _, user := range []string{"alice", "mallory", "root"} {
		for _, script := range []string{`LD_LIBRARY_PATH=/opt/cudnn exec "$0"`, `exec env -i "$0"`, `CUDA_VISIBLE_DEVICES=0 exec "$0"`} {
			p := m.under(user, "memory=2Gi devices=2", script)
			checkTotal(t, p, 2*GiB)
			if uuids, told := p.UUIDs(), p.NVML(2).Total; len(uuids) != 1 || uuids[0] != card || told != 2*GiB {
				t.Errorf("%s's %s sees %v, and NVML gives it %d", user, script, uuids, told)
			}
			p.Alloc(1 * GiB)
			p.Refused(1 * GiB)
			m.checkShares("exec " + user)
			p.Close()
		}
	}
	m.CheckKills()

	m.under("alice", "memory=2Gi name=nb park-after=1s", `exec env -i "$0"`).Context(0)
	lab.Fails(t, m.CLI("park", "nb"), "LD_LIBRARY_PATH")
}

func TestCommandOfAnExecWaitsForTheDaemonAndIsNeverBare(t *testing.T) {
	m := newMachine(t, "t4", "")
	p := m.under("alice", "memory=2Gi", `exec env -i "$0"`)
	m.StopDaemon()
	started := p.Later("context 0")
	m.StartDaemon()
	started()
	checkTotal(t, p, 2*GiB)
}

func TestCUDAWorksWithNoDaemonAfterAnUpgradeAndAfterUndo(t *testing.T) {
	m := newMachine(t, "t4", "[quota]\nmemory = '4Gi'")
	lab.CheckHas(t, m.doctor(), "a program that asks for nothing gets a share")
	m.KillDaemon()
	p := m.start("alice")
	checkBare(p)
	lab.CheckHas(t, p.Stderr(), "no share and no cap")
	lab.CheckHas(t, m.doctor(), "programs have the bare driver")

	lab.Check(t, m.Sim.UpgradeDriver("590.44.01"))
	m.installDriverIn(m.Sim.LibraryDir())
	checkBare(m.start("alice"))
	m.StartDaemon()
	running := m.start("alice").Context(0)
	running.Refused(5 * GiB)

	m.Daemon.Signal(syscall.SIGSTOP)
	lab.Output(t, plain("bob", m.Command(m.probe(), "nvml 0")))
	m.Daemon.Signal(syscall.SIGCONT)

	lab.Check(t, os.Remove("/etc/gpu-shared/host/0/libcuda.so.nvidia"))
	lab.CheckHas(t, m.doctor(), "libcuda.so.nvidia leads to", "setup host")
	lab.Output(t, m.CLI("setup", "HOST", "--undo"))
	running.Alloc(3 * GiB)
	running.Close()
	m.AwaitEmpty()
	checkBare(m.start("alice"))
	lab.CheckHas(t, m.doctor(), "has no share")
}

// doctor may fail, as the machine has no engine set up.
func (m machine) doctor() string {
	out, _ := plain("root", m.CLI("doctor", "--json")).Output()
	return string(out)
}

func TestPartitionThatSomeoneElseMadeKeepsWorking(t *testing.T) {
	m := newMachine(t, "h100", "")
	lab.Output(t, m.CLI("mig", "enable", "0"))
	uuid, err := m.Sim.Partition(0, "2g.20gb", 0)
	lab.Check(t, err)
	m.start("alice", "CUDA_VISIBLE_DEVICES="+uuid).Context(0).Alloc(8 * GiB)
	m.checkShares()
}

func TestSetupRefusesLibrariesThatAUserCouldReplace(t *testing.T) {
	lab.NeedSandbox(t)
	node := lab.NewNode(t, "t4")
	lab.Check(t, os.Chown(node.Install()+"/libexec", 4001, 4001))
	lab.Fails(t, node.CLI("setup", "host"), "writable only by root")
	if _, err := os.Stat("/etc/gpu-shared/host"); err == nil {
		t.Errorf("it has made its folder all the same")
	}
}

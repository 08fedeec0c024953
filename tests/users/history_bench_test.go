package users

import (
	"bufio"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
)

// BenchmarkHistoryOfAMillion gives the least CPU time of five runs of each, which take turns. The target for table/json is 1.2.
func BenchmarkHistoryOfAMillion(b *testing.B) {
	node := lab.NewNode(b, "t4")
	path := filepath.Join(layout.HistoryDir(node.StateDir()), "00000001.jsonl")
	lab.WriteFile(b, path, "", 0o644)
	file, err := os.Create(path)
	lab.Check(b, err)
	defer file.Close()
	out := bufio.NewWriter(file)
	for i := range 1_000_000 {
		lab.Check(b, json.NewEncoder(out).Encode(history.Record{
			User: fmt.Sprint("user", i%50), Seconds: 1234.56, WaitSeconds: 78.9, GPUSeconds: 987.65, GPUs: 1, Cap: 8 * GiB, Peak: 5 * GiB,
			ByteSeconds: 10604789649900, Model: "Tesla T4",
			Cards: []history.Card{{UUID: "GPU-e1a5fd15-33d6-b9b5-a44c-0de2ef2cbeb8", Model: "Tesla T4", GPUSeconds: 987.65, ByteSeconds: 10604789649900}},
			End:   history.Exited, ExitStatus: new(0), Ended: time.Unix(1.8e9, 0).UTC(), Share: share.ID(fmt.Sprintf("%012x", i)), Kind: share.KindExec,
			Name: fmt.Sprint("sweep-", i), Command: "python train.py --learning-rate 0.001 --batch-size 64",
		}))
	}
	lab.Check(b, out.Flush())
	for b.Loop() {
		best := map[string]float64{"table": math.Inf(1), "json": math.Inf(1)}
		for range 5 {
			for name, args := range map[string][]string{"table": {"history"}, "json": {"history", "--json"}} {
				cmd := node.CLI(args...)
				lab.Check(b, cmd.Run())
				best[name] = min(best[name], (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds())
				b.ReportMetric(best[name], name+"-s")
				b.ReportMetric(float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1024, name+"-MiB")
			}
		}
		b.ReportMetric(best["table"]/best["json"], "table/json")
	}
	b.ReportMetric(0, "ns/op")
}

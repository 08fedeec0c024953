package admit

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// cardsWith gives cards of 16Gi, with that many Gi booked on each.
func cardsWith(booked ...share.Bytes) []Card {
	cards := make([]Card, len(booked))
	for i, b := range booked {
		cards[i] = Card{Index: i, Minor: 9 - i, UUID: fmt.Sprint("GPU-a", i), Label: fmt.Sprint("GPU ", i), Usable: 16 * share.GiB, Booked: b * share.GiB}
	}
	return cards
}

func request(t testing.TB, keys string) (r share.Request) {
	t.Helper()
	for pair := range strings.FieldsSeq(keys) {
		key, value, _ := strings.Cut(pair, "=")
		if err := r.Set(key, value); err != nil {
			t.Fatal(err)
		}
	}
	return r
}

func TestPlacement(t *testing.T) {
	for _, c := range []struct {
		keys, max string
		ask       client.Ask
		pack      bool
		change    func([]Card)
		want      string // the cards and caps, or part of the refusal
		code      client.Code
	}{
		{keys: "memory=4Gi", want: "GPU-a1:4Gi"},
		{keys: "memory=4Gi", pack: true, want: "GPU-a0:4Gi"},
		{keys: "memory=5Gi", pack: true, want: "GPU-a2:5Gi"},
		{keys: "memory=25% gpus=2", want: "GPU-a1:4Gi GPU-a2:4Gi"},
		{keys: "memory=1Gi devices=0,GPU-a2", want: "GPU-a2:1Gi"},
		{keys: "memory=1Gi", ask: client.Ask{Visible: []string{"0", "2"}}, want: "GPU-a0:1Gi GPU-a2:1Gi"},
		{keys: "memory=1Gi", ask: client.Ask{Visible: []string{"all"}}, want: "GPU-a1:1Gi"},
		{keys: "memory=1Gi gpus=1", ask: client.Ask{Minors: []int{9, 7}}, want: "GPU-a2:1Gi"},
		{keys: "memory=1Gi", change: func(c []Card) { c[1].Problem = "unhealthy" }, want: "GPU-a2:1Gi"},
		{keys: "memory=1Gi compute=30", change: func(c []Card) { c[1].Compute = 71 }, want: "GPU-a2:1Gi"},
		{keys: "memory=16Gi", change: func(c []Card) { c[1].Reserve, c[1].Others = share.GiB, share.GiB }, want: "GPU-a1:16Gi"},

		{keys: "memory=16Gi", change: func(c []Card) { c[1].Others = share.GiB }, want: "no share hold 1Gi", code: client.CodeNoRoom},
		{keys: "memory=9Gi gpus=2", want: "GPU 2 has 8Gi free of 16Gi", code: client.CodeNoRoom},
		{keys: "memory=1Gi compute=30 devices=1", change: func(c []Card) { c[1].Compute = 80 }, want: "20% of its time", code: client.CodeNoRoom},
		{keys: "memory=17Gi", want: "no GPU has 17Gi", code: client.CodeInvalid},
		{keys: "memory=9Gi", max: "memory=50%", want: "allows 8Gi", code: client.CodeInvalid},
		{keys: "memory=1Gi gpus=2", max: "gpus=1", want: "max.gpus", code: client.CodeInvalid},
		{keys: "memory=1Gi gpus=4", want: "has 3 to choose from", code: client.CodeInvalid},
		{keys: "memory=1Gi devices=3", want: `no GPU "3"`, code: client.CodeInvalid},
		{keys: "memory=1Gi devices=GPU-a", want: "write more", code: client.CodeInvalid},
		{keys: "memory=1Gi devices=0", ask: client.Ask{Visible: []string{"1"}}, want: "one place", code: client.CodeInvalid},
		{keys: "memory=1Gi isolation=mig", want: "GPU 0 is not in MIG mode", code: client.CodeInvalid},
		{keys: "memory=1Gi isolation=mig gpus=2", want: "more than one GPU", code: client.CodeInvalid},

		{ask: client.Ask{Exact: []share.GPU{{UUID: "GPU-a2", Cap: share.GiB}, {UUID: "GPU-a0", Cap: 4 * share.GiB}}}, want: "GPU-a2:1Gi GPU-a0:4Gi"},
		{ask: client.Ask{Exact: []share.GPU{{UUID: "GPU-a0", Cap: 5 * share.GiB}}}, want: "has 4Gi", code: client.CodeNoRoom},
		{ask: client.Ask{Exact: []share.GPU{{UUID: "GPU-a0", Cap: 3 * share.GiB}, {UUID: "GPU-a0", Cap: 3 * share.GiB}}}, want: "twice", code: client.CodeInvalid},
	} {
		cards := cardsWith(12, 0, 8)
		if c.change != nil {
			c.change(cards)
		}
		c.ask.Request = request(t, c.keys)
		gpus, err := Place(c.ask, cards, Policy{Pack: c.pack, Max: request(t, c.max)})
		var got []string
		for _, g := range gpus {
			got = append(got, fmt.Sprintf("%s:%v", g.UUID, g.Cap))
		}
		if client.CodeOf(err) != c.code || err == nil && strings.Join(got, " ") != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s %+v: got %v, %v (%s); want %s (%s)", c.keys, c.ask, got, err, client.CodeOf(err), c.want, c.code)
		}
	}
}

func TestBusyCardIsPassedOverWhenSpreading(t *testing.T) {
	cards := cardsWith(2, 6)
	cards[0].Load = 90
	gpus, err := Place(client.Ask{Request: request(t, "memory=1Gi")}, cards, Policy{})
	check(t, "busy", gpus[0].UUID, err, "GPU-a1")
}

func TestPlacementNeverOverbooksAndRefusesNothingThatFits(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		cards := cardsWith(make([]share.Bytes, 1+random.IntN(4))...)
		for range 20 {
			r := share.Request{
				Memory:  share.Memory{Bytes: share.Bytes(1+random.IntN(8192)) * share.MiB},
				Compute: share.Percent(random.IntN(40)), GPUs: 1 + random.IntN(len(cards)),
			}
			room := 0
			for _, c := range cards {
				if c.Booked+r.Memory.Bytes <= c.Usable && c.Compute+r.Compute <= 100 {
					room++
				}
			}
			gpus, err := Place(client.Ask{Request: r}, cards, Policy{Pack: random.IntN(2) == 0})
			if (err == nil) != (room >= r.GPUs) || err == nil && len(gpus) != r.GPUs {
				t.Fatalf("%+v on %+v gives %v, %v", r, cards, gpus, err)
			}
			for i, g := range gpus {
				found, _ := Find(cards, g.UUID)
				c := &cards[found.Index]
				c.Booked, c.Compute = c.Booked+g.Cap, c.Compute+g.Compute
				if c.Booked > c.Usable || c.Compute > 100 || i > 0 && gpus[i-1].UUID == g.UUID {
					t.Fatalf("%v overbooks %+v", gpus, c)
				}
			}
		}
	}
}

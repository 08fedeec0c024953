package ledger

import (
	"reflect"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func TestBookedCountsEachCapForAsLongAsItWasBooked(t *testing.T) {
	at := func(seconds int64) time.Time { return time.Unix(1e9+seconds, 0) }
	// A record with no sum yet, which has been parked for 4 s.
	r := Record{Share: share.Share{Created: at(0), GPUs: []share.GPU{{Cap: 8}, {Cap: 8}}}, Totals: client.ParkingTotals{ParkedSeconds: 4}}
	r.Booked = r.BookedUntil(at(14))
	r.Share.GPUs = []share.GPU{{Cap: 1}, {Cap: 2}}
	r.Booked = r.BookedUntil(at(24))
	r.Checkpoint = Checkpoint{State: client.StateParked, Since: at(24)}
	r.Booked = r.BookedUntil(at(1000))
	r.Checkpoint.State = client.StateWaking
	if got, want := r.BookedUntil(at(1001)), (Booked{at(1001), 10*16 + 10*3 + 3, 8, []float64{91, 102}}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

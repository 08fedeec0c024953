package history

import (
	"bytes"
	"encoding/json"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// DecodeHead sets r's fields from User to Ended but for ExitStatus, and Cards if Model is Mixed. Totals need no more.
// It reads a line as Writer makes it far faster than encoding/json can, and leaves any other to that.
func DecodeHead(line []byte, r *Record) {
	s := scanner{line: line}
	r.User = s.text(`{"user":"`, r.User)
	r.Seconds, r.WaitSeconds, r.GPUSeconds = s.number(`,"seconds":`), s.number(`,"waitSeconds":`), s.number(`,"gpuSeconds":`)
	r.GPUs, r.Cap, r.Peak = int(s.number(`,"gpus":`)), share.Bytes(s.number(`,"cap":`)), share.Bytes(s.number(`,"peak":`))
	r.ByteSeconds, r.Kills = s.number(`,"byteSeconds":`), uint64(s.number(`,"kills":`))
	r.End = End(s.text(`,"end":"`, string(r.End)))
	r.Model = s.text(`,"model":"`, r.Model)
	s.number(`,"exitStatus":`)
	ended, _, _ := bytes.Cut(s.after(`,"ended":"`), []byte(`"`))
	if r.Ended.UnmarshalText(ended) != nil || r.End == "" || r.Model == Mixed {
		*r = Record{}
		_ = json.Unmarshal(line, r) // a field that a later release has changed stays empty
	}
}

// scanner reads JSON with no spaces, escapes, signs or exponents. It gets no further than the first of those.
type scanner struct {
	line []byte
	at   int
}

// after gives what follows key, or nothing if key does not come next.
func (s *scanner) after(key string) []byte {
	if rest := s.line[s.at:]; len(rest) > len(key) && string(rest[:len(key)]) == key {
		s.at += len(key)
		return rest[len(key):]
	}
	return nil
}

// text saves an allocation if the text is the likely one.
func (s *scanner) text(key, likely string) string {
	rest := s.after(key)
	for i, c := range rest {
		if c == '\\' {
			break
		} else if c == '"' {
			s.at += i + 1
			if string(rest[:i]) == likely {
				return likely
			}
			return string(rest[:i])
		}
	}
	return ""
}

func (s *scanner) number(key string) float64 {
	const maxDigits = 18 // more may not fit in an int64
	rest := s.after(key)
	var digits, scale int64
	for i, c := range rest[:min(len(rest), maxDigits+1)] {
		if c == '.' {
			scale = 1
			continue
		}
		if c-'0' > 9 {
			s.at += i
			break
		}
		digits, scale = digits*10+int64(c-'0'), scale*10
	}
	return float64(digits) / float64(max(scale, 1))
}

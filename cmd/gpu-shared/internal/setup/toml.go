package setup

import (
	"bytes"
	"errors"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
)

type table = map[string]any

// A key is a path through tables.
type key []string

func (k key) and(names ...string) key {
	return slices.Concat(k, names)
}

func (k key) within(outer key) bool {
	return len(k) >= len(outer) && slices.Equal(k[:len(outer)], outer)
}

// in gives nil if there is no such key.
func (k key) in(value any) any {
	for _, name := range k {
		t, _ := value.(table)
		value = t[name]
	}
	return value
}

var bareKey = regexp.MustCompile(`^[\w-]+$`)

func (k key) String() string {
	names := slices.Clone(k)
	for i, name := range names {
		if !bareKey.MatchString(name) {
			names[i] = strconv.Quote(name)
		}
	}
	return strings.Join(names, ".")
}

// A document is TOML that is edited line by line, so that its comments and layout stay.
type document struct {
	original []byte
	text     []byte
	tree     table // what text is to mean
	changed  bool
}

func parseTOML(text []byte) (*document, error) {
	d := &document{original: text, text: decode(text), tree: table{}}
	err := toml.Unmarshal(d.text, &d.tree)
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := syntax.Position()
		return nil, problem("correct it", "line %d: %w", line, err)
	}
	return d, err
}

// bytes gives the edited text. Where lines cannot hold the edit, as inside an
// inline table, the whole is written anew.
func (d *document) bytes() ([]byte, error) {
	if !d.changed {
		return d.original, nil
	}
	if again, err := parseTOML(d.text); err == nil && reflect.DeepEqual(pruned(again.tree), pruned(d.tree)) {
		return d.text, nil
	}
	return toml.Marshal(d.tree)
}

// pruned gives a table without the tables that hold no value.
func pruned(t table) table {
	kept := maps.Clone(t)
	for name, value := range t {
		if inner, ok := value.(table); ok {
			if kept[name] = pruned(inner); len(kept[name].(table)) == 0 {
				delete(kept, name)
			}
		}
	}
	return kept
}

// An entry is a table's header or a value, and where it stands in the text.
type entry struct {
	key        key
	header     bool
	start, end int
}

func (d *document) entries() []entry {
	var all []entry
	var parser unstable.Parser
	var current key
	for parser.Reset(d.text); parser.NextExpression(); {
		node := parser.Expression()
		e := entry{header: node.Kind != unstable.KeyValue, start: int(node.Raw.Offset), end: int(node.Raw.Offset + node.Raw.Length)}
		for names := node.Key(); names.Next(); {
			e.key = append(e.key, string(names.Node().Data))
			if e.header {
				e.start, e.end = int(names.Node().Raw.Offset), int(names.Node().Raw.Offset)
			}
		}
		if e.header {
			current = e.key
		} else {
			e.key = current.and(e.key...)
		}
		all = append(all, e)
	}
	return all
}

// lines widens an entry to whole lines.
func (d *document) lines(e entry) (start, end int) {
	rest, _, found := bytes.Cut(d.text[e.end:], []byte("\n"))
	if end = e.end + len(rest); found {
		end++
	}
	return bytes.LastIndexByte(d.text[:e.start], '\n') + 1, end
}

// set gives a key a value. A table's keys are set one by one, and its others stay.
func (d *document) set(k key, value any) {
	if t, ok := value.(table); ok {
		for _, tables := range []bool{false, true} {
			for _, name := range slices.Sorted(maps.Keys(t)) {
				if _, isTable := t[name].(table); isTable == tables {
					d.set(k.and(name), t[name])
				}
			}
		}
		return
	}
	if reflect.DeepEqual(k.in(d.tree), value) {
		return
	}
	parent, name := k[:len(k)-1], k[len(k)-1]
	t := d.tree
	for _, name := range parent {
		if _, ok := t[name].(table); !ok {
			t[name] = table{}
		}
		t = t[name].(table)
	}
	t[name], d.changed = value, true

	encoded, _ := toml.Marshal(table{name: value}) // bytes finds any that went wrong
	d.place(k, bytes.TrimSpace(encoded))
}

// place puts a key's line where the key was, or else last in its table.
func (d *document) place(k key, line []byte) {
	end, parent := newline(d.text), k[:len(k)-1]
	if len(d.text) > 0 && !bytes.HasSuffix(d.text, []byte("\n")) {
		d.text = slices.Concat(d.text, end)
	}
	var last *entry
	inParent := len(parent) == 0
	for _, e := range d.entries() {
		if e.header {
			inParent = slices.Equal(e.key, parent)
		}
		if inParent && slices.Equal(e.key, k) {
			d.text = slices.Concat(d.text[:e.start], line, d.text[e.end:])
			return
		}
		if inParent {
			last = &e
		}
	}
	switch {
	case last != nil:
		start, stop := d.lines(*last)
		indent := d.text[start : stop-len(bytes.TrimLeft(d.text[start:stop], " \t"))]
		d.text = slices.Concat(d.text[:stop], indent, line, end, d.text[stop:])
	case len(parent) == 0:
		d.text = slices.Concat(line, end, d.text)
	default:
		if len(d.text) > 0 {
			d.text = slices.Concat(d.text, end)
		}
		d.text = slices.Concat(d.text, []byte("["+parent.String()+"]"), end, line, end)
	}
}

// delete takes out a key and all below it.
func (d *document) delete(k key) {
	if k.in(d.tree) == nil {
		return
	}
	delete(k[:len(k)-1].in(d.tree).(table), k[len(k)-1])
	d.changed = true
	for _, e := range slices.Backward(d.entries()) {
		if e.key.within(k) {
			start, end := d.lines(e)
			d.text = slices.Concat(d.text[:start], d.text[end:])
		}
	}
}

// restore gives a key the value that it had in original, if it still has ours.
func (d *document) restore(k key, ours any, original []byte) {
	if k.in(d.tree) != ours {
		return
	}
	if was, err := parseTOML(original); err == nil && k.in(was.tree) != nil {
		d.set(k, k.in(was.tree))
	} else {
		d.delete(k)
	}
}

// merge lays one table over another, as an engine does with its files.
func merge(into table, from any) {
	over, _ := from.(table)
	for name, value := range over {
		if _, ok := value.(table); !ok {
			into[name] = value
			continue
		}
		if _, ok := into[name].(table); !ok {
			into[name] = table{}
		}
		merge(into[name].(table), value)
	}
}

package main

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cpuguy83/go-md2man/v2/md2man"
	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/setup"
)

// manualCommand lets `make install` make the man pages and the completions from
// the commands themselves, so that they cannot fall behind.
var manualCommand = &cli.Command{
	Name:      "write-manual",
	Hidden:    true,
	ArgsUsage: "DIR",
	Action: func(c *cli.Context) error {
		if c.NArg() != 1 {
			return errors.New("write-manual needs a folder, such as /usr/share")
		}
		root := &cli.Command{Name: c.App.Name, Usage: c.App.Usage, ArgsUsage: "COMMAND", Flags: c.App.Flags, Subcommands: c.App.Commands}
		fish, err := c.App.ToFishCompletion()
		files := map[string]string{
			"man/man1/gpu-shared.1":                     manPage(root.Name, root),
			"bash-completion/completions/gpu-shared":    fmt.Sprintf(bashCompletion, completionCases(root)),
			"zsh/site-functions/_gpu-shared":            fmt.Sprintf(zshCompletion, completionCases(root)),
			"fish/vendor_completions.d/gpu-shared.fish": fish,
		}
		for _, command := range verbs(root) {
			files["man/man1/gpu-shared-"+command.Name+".1"] = manPage(root.Name+" "+command.Name, command)
		}
		for name, content := range files {
			path := filepath.Join(c.Args().First(), name)
			err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644))
		}
		return err
	},
}

func verbs(command *cli.Command) []*cli.Command {
	return slices.DeleteFunc(command.VisibleCommands(), func(verb *cli.Command) bool { return verb.Name == "help" })
}

//go:embed manual.md
var manualText string

// manualSection gives the text under a heading of a page in manual.md, or "".
func manualSection(page, heading string) string {
	between := func(text, start, end string) string {
		_, text, _ = strings.Cut(text, start)
		text, _, _ = strings.Cut(text, end)
		return text
	}
	return between(between(manualText, "\n% "+page+"\n", "\n% "), "\n# "+heading+"\n", "\n# ")
}

func manPage(call string, command *cli.Command) string {
	var page strings.Builder
	name := strings.ReplaceAll(call, " ", "-")
	fmt.Fprintf(&page, "%% %s 1\n\n# NAME\n\n%s - %s\n\n# SYNOPSIS\n\n**%s** [OPTION...] %s\n\n", strings.ToUpper(name), name, command.Usage, call, command.ArgsUsage)
	if description := strings.ReplaceAll(command.Description, "_", `\_`) + manualSection(name, "DESCRIPTION"); description != "" {
		fmt.Fprintf(&page, "# DESCRIPTION\n\n%s\n\n", description)
	}
	heading := "# COMMANDS\n\n"
	for _, verb := range verbs(command) {
		fmt.Fprintf(&page, "%s**%s** %s\n: %s\n\n", heading, verb.Name, verb.ArgsUsage, verb.Usage)
		heading = ""
	}
	heading = "# OPTIONS\n\n"
	for _, flag := range command.VisibleFlags() {
		spelling, usage, _ := strings.Cut(flag.String(), "\t")
		fmt.Fprintf(&page, "%s**%s**\n: %s\n\n", heading, spelling, strings.ReplaceAll(usage, "_", `\_`))
		heading = ""
	}
	for _, heading := range []string{"OUTPUT", "EXIT STATUS", "ENVIRONMENT", "FILES", "EXAMPLES"} {
		if section := cmp.Or(manualSection(name, heading), manualSection("all", heading)); section != "" {
			fmt.Fprintf(&page, "# %s\n%s\n\n", heading, section)
		}
	}
	page.WriteString("# SEE ALSO\n\n**gpu-shared**(1), **gpu-shared-runtime**(1), a page **gpu-shared-COMMAND**(1) for each command, and the manual in share/doc/gpu-shared\n")
	return string(md2man.Render([]byte(page.String())))
}

// completionCases gives the arms of a shell's case, from the last verb typed to the words that may follow.
func completionCases(root *cli.Command) string {
	words := func(command *cli.Command) string {
		var all []string
		for _, verb := range verbs(command) {
			all = append(all, verb.Name)
		}
		if command.Name == setupCommand.Name {
			all = append(all, setup.Names...)
		}
		for _, flag := range command.VisibleFlags() {
			all = append(all, "--"+flag.Names()[0])
		}
		return strings.Join(all, " ")
	}
	cases := fmt.Sprintf("\t\t--) offer='' && break ;;\n\t\tgpu-shared | */gpu-shared) offer='%s' ;;\n", words(root))
	for _, verb := range verbs(root) {
		cases += fmt.Sprintf("\t\t%s) offer='%s' ;;\n", verb.Name, words(verb))
	}
	return cases
}

// Neither script runs the program: after `exec --`, that would run the user's command.
const (
	bashCompletion = `_gpu_shared() {
	local word offer
	for word in "${COMP_WORDS[@]:0:COMP_CWORD}"; do
		case $word in
%s		esac
	done
	mapfile -t COMPREPLY < <(compgen -W "$offer" -- "${COMP_WORDS[COMP_CWORD]}")
}
complete -o default -F _gpu_shared gpu-shared
`
	zshCompletion = `#compdef gpu-shared
local word offer
for word in "${(@)words[1,CURRENT-1]}"; do
		case $word in
%s		esac
done
compadd -- ${=offer} || _files
`
)

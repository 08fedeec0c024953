package handover

// Names gives the names by which the config turns hand-overs on.
func Names() []string { return []string{"volcano", "hami", "kai", "alibaba", "clearml", "nvidia"} }

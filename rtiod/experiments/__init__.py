"""The papers' incremental protocol: a data set is learned in phases, by several recipes."""

"""`make bench`: nbaccel beside its peers, interleaved in one run."""

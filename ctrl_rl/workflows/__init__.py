"""Jobs that wire the parts below together and fill a run folder."""

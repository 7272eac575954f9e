"""Arguments, widget, environment and file become one frozen `Settings`."""

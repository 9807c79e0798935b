"""Back ends: each turns a schedule into a program for one kind of device."""

"""What the host has, read without root and without changing anything."""

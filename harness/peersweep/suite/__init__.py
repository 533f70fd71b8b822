"""The sweep's cases as pytest items. `peersweep.plugin` supplies the cases and their outcomes."""

pytest_plugins = ["peersweep.plugin", "pytester"]

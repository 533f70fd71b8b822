from peersweep.cli import main

main()

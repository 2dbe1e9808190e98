from rlplatform.cli import main

main()

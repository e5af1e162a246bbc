from hames.cli import main

main()

from asyncrl_tui.cli import main

main()

from latentgym.cli.app import main

main()

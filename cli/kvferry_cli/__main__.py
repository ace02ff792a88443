from kvferry_cli.main import main

main()

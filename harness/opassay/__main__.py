from opassay.cli.main import main

main(prog_name="opassay")

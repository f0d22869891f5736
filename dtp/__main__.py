from dtp.cli.main import run

run()

from nybble.cli import app

app(prog_name="nybble")

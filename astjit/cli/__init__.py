"""The `astjit` command. Only `astjit run` ever imports Paddle or the user's code, and it does so in a child."""


def main() -> None:
    from astjit.cli.commands import app

    app(prog_name="astjit")

"""`python -m nbaccel`, the same as the `nbaccel` command."""

from nbaccel._cli.main import main

if __name__ == "__main__":
    main(prog_name="nbaccel")

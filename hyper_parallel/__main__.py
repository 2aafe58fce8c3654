"""`python -m hyper_parallel`."""

from hyper_parallel.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())

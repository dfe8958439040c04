"""`python -m rondo.pytorch` builds the backend ahead of its first use, and prints its path."""

import argparse
import sys


def main() -> None:
    argparse.ArgumentParser("python -m rondo.pytorch", description=__doc__).parse_args()
    try:
        from rondo.pytorch import build

        print(build.load().__file__)
    except (ImportError, RuntimeError) as error:
        sys.exit(f"rondo: {error}")


if __name__ == "__main__":
    main()

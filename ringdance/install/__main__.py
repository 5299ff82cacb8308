"""The last step of scripts/install.sh."""

import argparse
import sys

from ringdance.install import installer
from ringdance.install.installer import check_allreduce

__all__ = ["check_allreduce", "main"]


def main() -> int:
    about = installer.__doc__
    parser = argparse.ArgumentParser("scripts/install.sh", description=about, allow_abbrev=False)
    installer.add_arguments(parser)
    return installer.run(parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())

"""The command that errors name, when the remedy is to install something."""

import shlex
import sys

PIP = f"{shlex.quote(sys.executable)} -m pip"

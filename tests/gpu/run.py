#!/usr/bin/env python3
"""Check gpu-shared on a real card. No setting of the card is changed."""

import sys

from harness.runner import main

if __name__ == "__main__":
    sys.exit(main())

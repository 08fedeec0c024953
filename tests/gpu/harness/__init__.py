"""What runs the checks, and what they are written with. Standard library only."""

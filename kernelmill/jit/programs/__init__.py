"""What a finished trace leaves for later calls, and what is done when such a call fails."""

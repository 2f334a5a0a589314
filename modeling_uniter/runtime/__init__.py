"""What every command needs: owned outputs, identity by content, locks, signals, processes and errors."""

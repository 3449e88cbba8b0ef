"""What every layer needs from the machine: devices, memory, files and progress."""

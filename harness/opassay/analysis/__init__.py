"""What stored runs show when they are set side by side. It reads findings only."""
